#include "cuda/entry_points.h"
#include "cuda/head_dispatch.h"
#include "cuda/runtime.cuh"

namespace deepembed::cuda {
namespace {

bool uses_persistent_kernels(const HeadStack& stack) {
  if (stack.row_count > kMaxPersistentRows) return false;
  const int64_t row_tile_count = ceil_div(stack.row_count, kPersistentTileSize);
  int64_t multiply_add_count = 0, partial_count = 0;
  for (size_t index = 0; index <= stack.blocks.size(); ++index) {
    const HeadLinear& linear = stack.get_linear(index);
    if (linear.input_width > kMaxPersistentWidth || linear.output_width > kMaxPersistentWidth) {
      return false;
    }
    if (linear.weight) {
      multiply_add_count += row_tile_count * kPersistentTileSize *
                            round_up(linear.input_width, kPersistentTileSize) *
                            round_up(linear.output_width, kPersistentTileSize);
    }
    if (index < stack.blocks.size() && stack.blocks[index].norm.gamma) {
      partial_count += row_tile_count * linear.output_width;
    }
  }
  const int64_t cost_factor = stack.storage == Storage::kFloat32 ? 1 : kHalfPrecisionCostFactor;
  const int64_t gemm_cost = multiply_add_count * cost_factor / get_device_limits().sm_count;
  return gemm_cost + partial_count * kCostPerPartial <= kMaxPersistentCost;
}

}  // namespace

void head_forward(const HeadForward& args, Context& context) {
  if (uses_persistent_kernels(args)) return run_persistent_head_forward(args, context);
  run_cublas_head_forward(args, context);
}

void head_backward(const HeadBackward& args, Context& context) {
  if (uses_persistent_kernels(args)) return run_persistent_head_backward(args, context);
  run_cublas_head_backward(args, context);
}

}  // namespace deepembed::cuda
