#include "ops/op_context.h"
#include "ops/registration.h"

namespace deepembed::ops {
namespace {

// Numbered as in deepembed_ext/ops/embedding_bag.py.
enum GradLayout : int64_t { kNoGrad, kDenseGrad, kSparseGrad };

// Table i takes indices[i], which is either [row_count, bag_size], or 1-D and divided into bags by
// the next unused entry of `offsets`. `weights` is empty, or has the shapes of `indices`.
struct BagTensors {
  const std::vector<Tensor>&indices, &offsets, &weights;
  const std::vector<int64_t>& padding_indices;
  bool is_mean, include_last_offset;
};

const void* read_integers(OpContext& context, const Tensor& tensor, TensorName name,
                          bool& is_int64) {
  const ScalarType type = tensor.scalar_type();
  is_int64 = type == ScalarType::Long;
  require(is_int64 || type == ScalarType::Int, name, " must have dtype int32 or int64, but has ",
          type);
  return context.read_tensor(tensor, name, tensor.sizes(), type);
}

// Leaves the tables' data unset.
void read_bags(BagLookup& lookup, OpContext& context, const BagTensors& tensors,
               const std::vector<int64_t>& cardinalities, const std::vector<int64_t>& widths,
               ScalarType type) {
  const size_t table_count = lookup.table_count = widths.size();
  require(tensors.indices.size() == table_count && tensors.padding_indices.size() == table_count &&
              (tensors.weights.empty() || tensors.weights.size() == table_count),
          "indices, padding_indices and any weights need one entry for each of ", table_count,
          " tables");
  require<std::invalid_argument>(tensors.weights.empty() || !tensors.is_mean,
                                 "per_sample_weights need mode='sum'");
  lookup.is_mean = tensors.is_mean;
  size_t offsets_index = 0;
  for (size_t index = 0; index < table_count; ++index) {
    require(cardinalities[index] > 0 && widths[index] > 0, "table ", index, " is empty");
    lookup.tables.push_back({nullptr, cardinalities[index], widths[index], lookup.width});
    require(!__builtin_add_overflow(lookup.width, widths[index], &lookup.width),
            "the sum of widths overflows int64");

    const Tensor& indices = tensors.indices[index];
    const TensorName name("the input of table", index);
    Bags bags = {.lookup_count = indices.numel(), .padding_index = tensors.padding_indices[index]};
    require(bags.padding_index >= -1 && bags.padding_index < cardinalities[index], "padding_idx ",
            bags.padding_index, " is outside table ", index);
    bags.indices = read_integers(context, indices, name, bags.indices_are_int64);
    int64_t bag_count;
    if (indices.dim() == 2) {
      bag_count = indices.size(0);
      bags.bag_size = indices.size(1);
    } else {
      require(indices.dim() == 1 && offsets_index < tensors.offsets.size(), name,
              " must have 2 dimensions, or 1 and offsets, but has ", indices.dim());
      const Tensor& offsets = tensors.offsets[offsets_index++];
      const TensorName offsets_name("the offsets of table", index);
      require_rank(offsets, offsets_name, 1);
      bags.offsets = read_integers(context, offsets, offsets_name, bags.offsets_are_int64);
      bags.offset_count = offsets.numel();
      bag_count = bags.offset_count - tensors.include_last_offset;
      require(bag_count >= 0, offsets_name, " are empty, but include_last_offset is set");
    }
    if (index == 0) lookup.row_count = bag_count;
    require(bag_count == lookup.row_count, name, " has ", bag_count,
            " bags, but that of table 0 has ", lookup.row_count);
    if (!tensors.weights.empty()) {
      bags.weights = context.read_tensor(tensors.weights[index],
                                         TensorName("the per_sample_weights of table", index),
                                         indices.sizes(), type);
    }
    lookup.bags.push_back(bags);
  }
  require(offsets_index == tensors.offsets.size(), "offsets has ", tensors.offsets.size(),
          " entries, but ", offsets_index, " inputs have 1 dimension");
}

Tensor embedding_bag_forward(const std::vector<Tensor>& tables, const std::vector<Tensor>& indices,
                             const std::vector<Tensor>& offsets, const std::vector<Tensor>& weights,
                             const std::vector<int64_t>& padding_indices, bool is_mean,
                             bool include_last_offset, bool requires_finite_weights,
                             const OptionalTensor& seed, double dropout) {
  require(!tables.empty(), "there are no tables");
  OpContext context(tables[0]);
  std::vector<int64_t> cardinalities, widths;
  for (const Tensor& table : tables) {
    require_rank(table, TensorName("table", widths.size()), 2);
    cardinalities.push_back(table.size(0));
    widths.push_back(table.size(1));
  }
  const ScalarType type = tables[0].scalar_type();
  EmbeddingBagForward args{};
  args.storage = context.get_storage(tables[0], "table 0");
  args.dropout = context.make_dropout(seed, dropout);
  args.requires_finite_weights = requires_finite_weights;
  read_bags(args, context,
            {indices, offsets, weights, padding_indices, is_mean, include_last_offset},
            cardinalities, widths, type);
  for (size_t index = 0; index < tables.size(); ++index) {
    args.tables[index].data = const_cast<void*>(context.read_tensor(
        tables[index], TensorName("table", index), tables[index].sizes(), type));
  }
  Tensor output = context.allocate_result(args.output, {args.row_count, args.width}, type);
  get_active_kernels().embedding_bag_forward(args, context);
  return output;
}

// Returns each table's dense gradient or sparse values; the gradient of each of `weights`, if
// `tables` is not empty; and the [1, row_count] indices of each sparse gradient.
std::vector<Tensor> embedding_bag_backward(
    const Tensor& grad_output, const std::vector<Tensor>& tables,
    const std::vector<Tensor>& indices, const std::vector<Tensor>& offsets,
    const std::vector<Tensor>& weights, const std::vector<int64_t>& padding_indices, bool is_mean,
    bool include_last_offset, const std::vector<int64_t>& cardinalities,
    const std::vector<int64_t>& widths, const std::vector<int64_t>& grad_layouts,
    const OptionalTensor& seed, double dropout) {
  const size_t table_count = widths.size();
  require(
      table_count > 0 && cardinalities.size() == table_count && grad_layouts.size() == table_count,
      "cardinalities, widths and grad_layouts must have the same nonzero length");
  require(tables.empty() || (tables.size() == table_count && !weights.empty()),
          "the gradient of weights needs every table and its weights");
  OpContext context(grad_output);
  const ScalarType type = grad_output.scalar_type();
  EmbeddingBagBackward args{};
  args.storage = context.get_storage(grad_output, "grad_output");
  args.dropout = context.make_dropout(seed, dropout);
  read_bags(args, context,
            {indices, offsets, weights, padding_indices, is_mean, include_last_offset},
            cardinalities, widths, type);
  args.grad_output =
      context.read_tensor(grad_output, "grad_output", {args.row_count, args.width}, type);

  std::vector<Tensor> results;
  for (size_t index = 0; index < table_count; ++index) {
    const int64_t layout = grad_layouts[index];
    require(layout >= kNoGrad && layout <= kSparseGrad, "grad_layouts holds ", layout);
    EmbeddingTable& table = args.tables[index];
    results.push_back(context.allocate_result(table.data, {table.cardinality, table.width}, type,
                                              layout == kDenseGrad));
    args.grads.push_back({layout == kSparseGrad});
  }
  for (size_t index = 0; index < tables.size(); ++index) {
    BagGrads& grads = args.grads[index];
    grads.table = context.read_tensor(tables[index], TensorName("table", index),
                                      {cardinalities[index], widths[index]}, type);
    results.push_back(context.allocate_result(grads.grad_weights, indices[index].sizes(), type));
  }
  args.allocate_sparse_grad = [&](int64_t table, int64_t row_count) {
    SparseGrad grad;
    results[table] = context.allocate_result(grad.values, {row_count, widths[table]}, type);
    results.push_back(context.allocate_result(grad.indices, {1, row_count}, ScalarType::Long));
    return grad;
  };
  get_active_kernels().embedding_bag_backward(args, context);
  return results;
}

}  // namespace

DE_REGISTER_OP(embedding_bag_forward,
               "(Tensor[] tables, Tensor[] indices, Tensor[] offsets, Tensor[] weights,"
               " int[] padding_indices, bool is_mean, bool include_last_offset,"
               " bool requires_finite_weights, Tensor? seed, float dropout) -> Tensor")
DE_REGISTER_OP(embedding_bag_backward,
               "(Tensor grad_output, Tensor[] tables, Tensor[] indices, Tensor[] offsets,"
               " Tensor[] weights, int[] padding_indices, bool is_mean, bool include_last_offset,"
               " int[] cardinalities, int[] widths, int[] grad_layouts, Tensor? seed,"
               " float dropout) -> Tensor[]")

}  // namespace deepembed::ops
