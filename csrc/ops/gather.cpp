#include "ops/op_context.h"
#include "ops/registration.h"

namespace deepembed::ops {
namespace {

const int64_t* read_indices(OpContext& context, const Tensor& indices, TensorName name) {
  require(indices.numel() > 0, name, " must not be empty");
  return static_cast<const int64_t*>(
      context.read_tensor(indices, name, {indices.numel()}, ScalarType::Long));
}

// Returns each source's batch, then the step's slot, then its seeds. A source whose window length
// is 0 is indexed by row. Each of the others takes the next tensor of `starts`.
std::vector<Tensor> gather_batch(const std::vector<Tensor>& sources,
                                 const std::vector<int64_t>& window_lengths,
                                 const std::vector<Tensor>& starts, const OptionalTensor& order,
                                 int64_t batch_size, const Tensor& cursor,
                                 const Tensor& learning_rates, const Tensor& learning_rate,
                                 const Tensor& base_seed, int64_t seed_count) {
  require(get_active_kernels().gather_batch != nullptr, "this device has no gather_batch kernel");
  require(!sources.empty() && window_lengths.size() == sources.size(),
          "there must be at least one source, and a window length for each");
  require(batch_size > 0 && seed_count >= 0, "batch_size must be positive and seed_count must not ",
          "be negative, but they are ", batch_size, " and ", seed_count);
  require(learning_rates.numel() > 0, "learning_rates must not be empty");
  OpContext context(sources[0]);
  GatherBatch args{};
  args.batch_size = batch_size;
  args.cursor =
      static_cast<StepCursor*>(context.get_mutable_data(cursor, "cursor", {3}, ScalarType::Long));
  if (order) {
    args.order = read_indices(context, *order, "order");
    args.order_size = order->numel();
  }
  args.slot_count = learning_rates.numel();
  args.learning_rates = context.read_floats(learning_rates, "learning_rates", {args.slot_count});
  args.learning_rate = static_cast<float*>(
      context.get_mutable_data(learning_rate, "learning_rate", {1}, ScalarType::Float));
  args.base_seed = static_cast<const int64_t*>(
      context.read_tensor(base_seed, "base_seed", {1}, ScalarType::Long));
  args.seed_count = seed_count;

  std::vector<Tensor> results;
  size_t windowed_count = 0;
  for (size_t index = 0; index < sources.size(); ++index) {
    const Tensor& tensor = sources[index];
    const TensorName name("source", index);
    require(tensor.dim() > 0 && tensor.size(0) > 0, name, " must have at least one row");
    const int64_t row_count = tensor.size(0), window_length = window_lengths[index];
    require(window_length >= 0 && window_length <= row_count, name, " has ", row_count,
            " rows, but its window length is ", window_length);
    GatherSource source = {context.read_tensor(tensor, name, tensor.sizes(), tensor.scalar_type()),
                           row_count,
                           tensor.numel() / row_count * static_cast<int64_t>(tensor.element_size()),
                           nullptr,
                           row_count,
                           1};
    std::vector<int64_t> shape = tensor.sizes().vec();
    shape[0] = batch_size;
    if (window_length > 0) {
      require(windowed_count < starts.size(), name, " has a window length but no starts");
      source.starts =
          read_indices(context, starts[windowed_count], TensorName("starts", windowed_count));
      source.sample_count = starts[windowed_count++].numel();
      source.window_length = window_length;
      shape.insert(shape.begin() + 1, window_length);
    }
    results.push_back(context.allocate_result(source.output, shape, tensor.scalar_type()));
    args.sources.push_back(source);
  }
  require(windowed_count == starts.size(), "there are ", starts.size(), " tensors of starts for ",
          windowed_count, " windowed sources");
  results.push_back(context.allocate_result(args.slot, {1}, ScalarType::Long));
  results.push_back(context.allocate_result(args.seeds, {seed_count}, ScalarType::Long));
  get_active_kernels().gather_batch(args, context);
  return results;
}

}  // namespace

DE_REGISTER_OP(gather_batch,
               "(Tensor[] sources, int[] window_lengths, Tensor[] starts, Tensor? order,"
               " int batch_size, Tensor(a!) cursor, Tensor learning_rates,"
               " Tensor(b!) learning_rate, Tensor base_seed, int seed_count) -> Tensor[]")

}  // namespace deepembed::ops
