// A block computes a 32 x 32 tile of one GEMM. Its four groups of 64 threads each take a quarter of
// k, at 4 x 4 results per thread, so that even a small GEMM occupies the GPU. A GEMM with a large k
// and a small result, such as a weight gradient, is also split along k between blocks, and a second
// launch adds the partial sums. Every sum has a fixed order.
#include "cuda/cublas.cuh"
#include "cuda/gemm.cuh"
#include "cuda/runtime.cuh"

namespace deepembed::cuda {
namespace {

constexpr int kTile = 32, kTileK = 64, kGroupCount = 4;
constexpr int kLoadsPerThread = kTile * kTileK / kThreads;
constexpr int kPitch = kTile + 4;  // keeps float4 reads aligned, and stores free of bank conflicts
constexpr int kMaxGemmsPerLaunch = 3;  // the independent GEMMs of a backward pass
constexpr double kMinCublasFlops = 5e8;

struct GemmParams : GemmArgs {
  int64_t first_block;  // of gemm_tile_kernel
  int64_t first_sum;    // the first thread of gemm_reduce_splits_kernel
  int64_t column_tile_count, split_count, k_per_split;
  float* partial_sums;  // [split_count, m, n + 1], with a_row_sums last; null if not split
};

struct GroupedGemmParams {
  int count;
  GemmParams gemms[kMaxGemmsPerLaunch];
};

union SharedTiles {
  float operands[2][kTileK][kPitch];
  struct {
    float tile[kGroupCount][kTile][kTile + 1];
    float a_row_sums[kThreads / kTile][kTile];
  } totals;
};

// Holds a thread's elements of the next tile in registers while the current one is multiplied.
class TileLoader {
 public:
  DE_DEVICE TileLoader(GemmOperand<float> operand, int64_t first, int64_t count) {
    // Adjacent threads follow whichever axis is contiguous. Either way k advances by 8.
    const bool is_k_contiguous = operand.k_stride == 1;
    line_ = is_k_contiguous ? threadIdx.x / 8 : threadIdx.x % kTile;
    k_ = is_k_contiguous ? threadIdx.x % 8 : threadIdx.x / kTile;
    stride_ = operand.k_stride;
    data_ = first + line_ < count ? operand.data + (first + line_) * operand.stride : nullptr;
  }

  DE_DEVICE void load_tile(int64_t first_k, int64_t k_end) {
#pragma unroll
    for (int index = 0; index < kLoadsPerThread; ++index) {
      const int64_t k = first_k + k_ + 8 * index;
      values_[index] = data_ && k < k_end ? data_[k * stride_] : 0.0f;
    }
  }

  DE_DEVICE void store_tile(float (&tile)[kTileK][kPitch]) const {
#pragma unroll
    for (int index = 0; index < kLoadsPerThread; ++index) {
      tile[k_ + 8 * index][line_] = values_[index];
    }
  }

 private:
  const float* data_;
  int64_t stride_;
  int line_, k_;
  float values_[kLoadsPerThread];
};

DE_DEVICE float get_bias(const GemmArgs& args, int64_t row, int64_t column) {
  return args.bias[column] * (args.bias_scales ? args.bias_scales[row] : 1.0f);
}

// Column n is the row's entry of a_row_sums.
DE_DEVICE void store_result(const GemmParams& params, int64_t row, int64_t column, float sum) {
  if (column < params.n) {
    params.result[row * params.result_stride + column] =
        params.bias ? sum + get_bias(params, row, column) : sum;
  } else {
    params.a_row_sums[row] = sum;
  }
}

__global__ void DE_BLOCK_BOUNDS
gemm_tile_kernel(const __grid_constant__ GroupedGemmParams grouped) {
  int index = 0;
  while (index + 1 < grouped.count && blockIdx.x >= grouped.gemms[index + 1].first_block) ++index;
  const GemmParams& params = grouped.gemms[index];
  const uint32_t block = blockIdx.x - params.first_block;
  const uint32_t split_count = params.split_count, column_tile_count = params.column_tile_count;
  const int64_t split = block % split_count;
  const int64_t first_column = int64_t{block / split_count % column_tile_count} * kTile;
  const int64_t first_row = int64_t{block / split_count / column_tile_count} * kTile;
  const int64_t k_begin = split * params.k_per_split;
  const int64_t k_end = get_min(k_begin + params.k_per_split, params.k);
  const bool sums_a_rows = params.a_row_sums && first_column == 0;

  SharedTiles& shared = *get_shared_memory<SharedTiles>();
  const int group = threadIdx.x / 64, row = threadIdx.x % 64 / 8 * 4, column = threadIdx.x % 8 * 4;
  const int lane = threadIdx.x % kTile, warp = threadIdx.x / kTile;
  TileLoader a_loader(params.a, first_row, params.m), b_loader(params.b, first_column, params.n);
  a_loader.load_tile(k_begin, k_end);
  b_loader.load_tile(k_begin, k_end);
  float sums[16] = {}, a_row_sum = 0;
  for (int64_t first_k = k_begin; first_k < k_end; first_k += kTileK) {
    a_loader.store_tile(shared.operands[0]);
    b_loader.store_tile(shared.operands[1]);
    __syncthreads();
    a_loader.load_tile(first_k + kTileK, k_end);
    b_loader.load_tile(first_k + kTileK, k_end);
#pragma unroll
    for (int step = 0; step < kTileK / kGroupCount; ++step) {
      const int k = step * kGroupCount + group;
      add_outer_product(sums, reinterpret_cast<const float4&>(shared.operands[0][k][row]),
                        reinterpret_cast<const float4&>(shared.operands[1][k][column]));
    }
    if (sums_a_rows) {
#pragma unroll
      for (int step = 0; step < kLoadsPerThread; ++step) {
        a_row_sum += shared.operands[0][warp * kLoadsPerThread + step][lane];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int element = 0; element < 16; ++element) {
    shared.totals.tile[group][row + element / 4][column + element % 4] = sums[element];
  }
  shared.totals.a_row_sums[warp][lane] = a_row_sum;
  __syncthreads();
  const auto store_sum = [&](int64_t result_row, int64_t result_column, float sum) {
    if (result_row >= params.m) return;
    if (params.partial_sums) {
      params.partial_sums[(split * params.m + result_row) * (params.n + 1) + result_column] = sum;
    } else {
      store_result(params, result_row, result_column, sum);
    }
  };
  for (int result_row = warp; result_row < kTile && first_column + lane < params.n;
       result_row += kThreads / kTile) {
    const auto& tile = shared.totals.tile;
    store_sum(first_row + result_row, first_column + lane,
              (tile[0][result_row][lane] + tile[1][result_row][lane]) +
                  (tile[2][result_row][lane] + tile[3][result_row][lane]));
  }
  if (sums_a_rows && warp == 0) {
    float total = 0;
    for (int warp_index = 0; warp_index < kThreads / kTile; ++warp_index) {
      total += shared.totals.a_row_sums[warp_index][lane];
    }
    store_sum(first_row + lane, params.n, total);
  }
}

__global__ void gemm_reduce_splits_kernel(const __grid_constant__ GroupedGemmParams grouped) {
  for (int index = 0; index < grouped.count; ++index) {
    const GemmParams& params = grouped.gemms[index];
    const int64_t offset = get_global_thread_index() - params.first_sum;
    const int64_t size = params.m * (params.n + 1);
    if (!params.partial_sums || offset < 0 || offset >= size) continue;
    const int64_t column = offset % (params.n + 1);
    if (column == params.n && !params.a_row_sums) return;
    store_result(params, offset / (params.n + 1), column,
                 sum_partials(params.partial_sums + offset, params.split_count, size));
  }
}

__global__ void gemm_add_bias_kernel(GemmArgs args) {
  const int64_t row = get_global_thread_index() / args.n;
  const int64_t column = get_global_thread_index() % args.n;
  if (row < args.m) args.result[row * args.result_stride + column] += get_bias(args, row, column);
}

void launch_gemms(GroupedGemmParams grouped, Context& context) {
  int64_t block_count = 0, sum_count = 0;
  for (int index = 0; index < grouped.count; ++index) {
    GemmParams& params = grouped.gemms[index];
    params.column_tile_count = std::max<int64_t>(ceil_div(params.n, kTile), 1);
    const int64_t tile_count = ceil_div(params.m, kTile) * params.column_tile_count;
    params.split_count =
        std::max<int64_t>(std::min({params.k / 512, 512 / tile_count, int64_t{128}}), 1);
    params.k_per_split = round_up(ceil_div(params.k, params.split_count), kTileK);
    params.first_block = block_count;
    params.first_sum = sum_count;
    block_count += tile_count * params.split_count;
    if (params.split_count > 1) {
      params.partial_sums =
          context.allocate_scratch<float>(params.split_count * params.m * (params.n + 1));
      sum_count += params.m * (params.n + 1);
    }
  }
  launch(gemm_tile_kernel, {block_count, kThreads, sizeof(SharedTiles)}, context, grouped);
  launch(gemm_reduce_splits_kernel, make_elementwise_grid(sum_count), context, grouped);
}

}  // namespace

void run_gemms(const std::vector<GemmArgs>& gemms, Context& context) {
  GroupedGemmParams grouped = {};
  Cublas cublas(context);
  for (GemmArgs args : gemms) {
    if (2.0 * args.m * args.n * args.k > kMinCublasFlops) {
      const CublasOperand a = {args.a.data, args.a.stride, args.a.k_stride};
      const CublasOperand b = {args.b.data, args.b.stride, args.b.k_stride};
      cublas.run_gemm({args.m, args.n, args.k, a, b, args.result, args.result_stride});
      if (args.bias) {
        launch(gemm_add_bias_kernel, make_elementwise_grid(args.m * args.n), context, args);
      }
      args.n = 0;
    }
    if (args.m == 0 || (args.n == 0 && !args.a_row_sums)) continue;
    grouped.gemms[grouped.count++] = {args};
    if (grouped.count == kMaxGemmsPerLaunch) launch_gemms(std::exchange(grouped, {}), context);
  }
  launch_gemms(grouped, context);
}

}  // namespace deepembed::cuda
