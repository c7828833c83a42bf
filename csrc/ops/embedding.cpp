#include "ops/op_context.h"
#include "ops/registration.h"

namespace deepembed::ops {
namespace {

// Leaves `width` as that of the tables alone, and their data unset.
void read_lookup(EmbeddingLookup& lookup, OpContext& context, const Tensor& cats,
                 const std::vector<int64_t>& cardinalities, const std::vector<int64_t>& widths,
                 const OptionalTensor& seed, double dropout) {
  const auto table_count = static_cast<int64_t>(widths.size());
  require(cats.dim() > 0, "cats must have a last dimension, with one index per table");
  require(cats.size(-1) == table_count, "cats has ", cats.size(-1), " columns, but there are ",
          table_count, " tables");
  const ScalarType type = cats.scalar_type();
  require(type == ScalarType::Long || type == ScalarType::Int,
          "cats must have dtype int32 or int64, but has ", type);
  lookup.cats = context.read_tensor(cats, "cats", cats.sizes(), type);
  lookup.cats_are_int64 = type == ScalarType::Long;
  lookup.dropout = context.make_dropout(seed, dropout);
  lookup.table_count = table_count;
  lookup.row_count = 1;
  for (int64_t axis = 0; axis + 1 < cats.dim(); ++axis) lookup.row_count *= cats.size(axis);
  for (int64_t index = 0; index < table_count; ++index) {
    require(cardinalities[index] > 0 && widths[index] > 0, "table ", index, " is empty");
    lookup.tables.push_back({nullptr, cardinalities[index], widths[index], lookup.width});
    require(!__builtin_add_overflow(lookup.width, widths[index], &lookup.width),
            "the sum of widths overflows int64");
  }
}

Tensor embedding_forward(const Tensor& cats, const OptionalTensor& nums,
                         const std::vector<Tensor>& tables, const OptionalTensor& seed,
                         double dropout) {
  OpContext context(cats);
  std::vector<int64_t> cardinalities, widths;
  for (const Tensor& table : tables) {
    require_rank(table, TensorName("table", widths.size()), 2);
    cardinalities.push_back(table.size(0));
    widths.push_back(table.size(1));
  }
  EmbeddingForward args{};
  read_lookup(args, context, cats, cardinalities, widths, seed, dropout);
  require(nums || !tables.empty(), "there are neither categorical nor numeric columns");
  const Tensor& dtype_source = tables.empty() ? *nums : tables[0];
  const ScalarType type = dtype_source.scalar_type();
  args.storage = context.get_storage(dtype_source, tables.empty() ? "nums" : "table 0");
  for (size_t index = 0; index < tables.size(); ++index) {
    args.tables[index].data = const_cast<void*>(context.read_tensor(
        tables[index], TensorName("table", index), tables[index].sizes(), type));
  }
  if (nums) {
    require_rank(*nums, "nums", cats.dim());
    args.numeric_width = nums->size(-1);
    args.nums =
        context.read_tensor(nums, "nums", replace_last_size(cats, args.numeric_width), type);
    args.width += args.numeric_width;
  }
  Tensor output = context.allocate_result(args.output, replace_last_size(cats, args.width), type);
  get_active_kernels().embedding_forward(args, context);
  return output;
}

std::vector<Tensor> embedding_backward(const Tensor& grad_output, const Tensor& cats,
                                       const std::vector<int64_t>& cardinalities,
                                       const std::vector<int64_t>& widths,
                                       const std::vector<bool>& needs_grad,
                                       const OptionalTensor& seed, double dropout) {
  OpContext context(cats);
  EmbeddingBackward args{};
  require(cardinalities.size() == widths.size() && needs_grad.size() == widths.size(),
          "cardinalities, widths and needs_grad must have the same length");
  read_lookup(args, context, cats, cardinalities, widths, seed, dropout);
  require_rank(grad_output, "grad_output", cats.dim());
  require(grad_output.size(-1) >= args.width, "grad_output has ", grad_output.size(-1),
          " columns, but the sum of widths is ", args.width);
  const ScalarType type = grad_output.scalar_type();
  args.storage = context.get_storage(grad_output, "grad_output");
  args.width = grad_output.size(-1);
  args.grad_output =
      context.read_tensor(grad_output, "grad_output", replace_last_size(cats, args.width), type);
  std::vector<Tensor> grads;
  for (size_t index = 0; index < widths.size(); ++index) {
    EmbeddingTable& table = args.tables[index];
    grads.push_back(context.allocate_result(table.data, {table.cardinality, table.width}, type,
                                            needs_grad[index]));
  }
  get_active_kernels().embedding_backward(args, context);
  return grads;
}

}  // namespace

DE_REGISTER_OP(embedding_forward,
               "(Tensor cats, Tensor? nums, Tensor[] tables, Tensor? seed, float dropout)"
               " -> Tensor")
DE_REGISTER_OP(embedding_backward,
               "(Tensor grad_output, Tensor cats, int[] cardinalities, int[] widths, bool[] "
               "needs_grad, Tensor? seed,"
               " float dropout) -> Tensor[]")

}  // namespace deepembed::ops
