// Prepares the operands of the head's cuBLAS GEMMs: casts the parameters to the op's storage, and
// applies any dropout to the input, all in one launch.
#include "cuda/head_columns.cuh"

namespace deepembed::cuda::head {
namespace {

constexpr int kMaxCopiesPerLaunch = 8;

// Each side is a single row. The target has the op's storage.
struct ArrayCopy {
  RowMajorMatrix source, target;
  bool is_source_float32;
  OutputDropout dropout;
  int64_t first_block;
};

struct CopyParams {
  int copy_count;
  ArrayCopy copies[kMaxCopiesPerLaunch];
};

template <Storage kStorage>
DE_DEVICE void load_values(float (&values)[kVectorWidth], const RowMajorMatrix& source,
                           int64_t first) {
  Vector<kStorage> vector;
  vector.load_any(source, 0, first);
  vector.unpack(values);
}

template <Storage kStorage>
__global__ void head_cast_dropout_kernel(const __grid_constant__ CopyParams params) {
  int index = 0;
  while (index + 1 < params.copy_count && blockIdx.x >= params.copies[index + 1].first_block) {
    ++index;
  }
  const ArrayCopy& copy = params.copies[index];
  const int64_t first = (get_global_thread_index() - copy.first_block * kThreads) * kVectorWidth;
  if (first >= copy.source.stride) return;
  float values[kVectorWidth];
  if (copy.is_source_float32) {
    load_values<Storage::kFloat32>(values, copy.source, first);
  } else {
    load_values<kStorage>(values, copy.source, first);
  }
  copy.dropout.apply_bits(values, copy.dropout.draw_bits(copy.dropout.load_seed(), first));
  Vector<kStorage>::store_any(copy.target, 0, first, values);
}

__global__ void head_copy_rows_kernel(RowMajorMatrix source, RowMajorMatrix target, Storage storage,
                                      int64_t row_count, int64_t width) {
  const int64_t row = get_global_thread_index() / width, column = get_global_thread_index() % width;
  if (row >= row_count) return;
  store(target.data, storage, row * target.stride + column,
        load(source.data, storage, row * source.stride + column));
}

void launch_copies(const std::vector<ArrayCopy>& copies, Storage storage, Context& context) {
  const auto kernel =
      select_storage(storage, [](auto type) { return head_cast_dropout_kernel<type()>; });
  for (size_t first = 0; first < copies.size(); first += kMaxCopiesPerLaunch) {
    CopyParams params = {};
    params.copy_count = std::min<size_t>(copies.size() - first, kMaxCopiesPerLaunch);
    int64_t block_count = 0;
    for (int index = 0; index < params.copy_count; ++index) {
      ArrayCopy& copy = params.copies[index] = copies[first + index];
      copy.first_block = block_count;
      block_count += ceil_div(copy.source.stride, kThreads * kVectorWidth);
    }
    launch(kernel, {block_count}, context, params);
  }
}

ArrayCopy make_input_copy(const HeadStack& stack, const void* source, void* target) {
  const int64_t count = stack.row_count * stack.get_linear(0).input_width;
  return {{source, count}, {target, count}, false, {stack.get_linear(0).dropout, 0}};
}

}  // namespace

GemmInputs prepare_gemm_inputs(const HeadStack& stack, Context& context) {
  const auto allocate = [&](int64_t count) {
    return context.allocate_scratch<char>(count * get_element_bytes(stack.storage));
  };
  std::vector<ArrayCopy> copies;
  const auto cast_parameter = [&](const float* parameter, int64_t count) -> const void* {
    if (!parameter || stack.storage == Storage::kFloat32) return parameter;
    copies.push_back({{parameter, count}, {allocate(count), count}, true});
    return copies.back().target.data;
  };
  const HeadLinear& first = stack.get_linear(0);
  GemmInputs inputs = {{stack.input, first.input_width}};
  if (first.dropout.seed) {
    inputs.input = {allocate(stack.row_count * first.input_width), first.input_width};
    copies.push_back(make_input_copy(stack, stack.input, inputs.input.data));
  }
  for (size_t index = 0; index <= stack.blocks.size(); ++index) {
    const HeadLinear& linear = stack.get_linear(index);
    inputs.weights.push_back(
        cast_parameter(linear.weight, linear.output_width * linear.input_width));
    inputs.biases.push_back(cast_parameter(linear.bias, linear.output_width));
  }
  launch_copies(copies, stack.storage, context);
  return inputs;
}

void copy_input_rows(const HeadStack& stack, const RowMajorMatrix& source,
                     const RowMajorMatrix& target, Context& context) {
  const int64_t width = stack.get_linear(0).input_width;
  launch(head_copy_rows_kernel, make_elementwise_grid(stack.row_count * width), context, source,
         target, stack.storage, stack.row_count, width);
}

void apply_input_dropout(const HeadStack& stack, void* data, Context& context) {
  if (!stack.get_linear(0).dropout.seed) return;
  launch_copies({make_input_copy(stack, data, data)}, stack.storage, context);
}

}  // namespace deepembed::cuda::head
