#include "cuda/tensor_core_weights.cuh"

namespace deepembed::cuda {
namespace {

constexpr int kUnitsPerBlock = 2, kMaxFragments = 256 / 8;

// A warp packs one unit. Each group of four lanes takes every eighth fragment.
template <bool kIsHalf>
__global__ void tensor_core_pack_weights_kernel(const __grid_constant__ TensorCoreLayer layer,
                                                TileConfig tile, bool is_backward,
                                                PackedWeights packed) {
  const int unit = get_global_thread_index() / kWarpSize, group = threadIdx.x % kWarpSize / 4;
  const int lane_in_group = threadIdx.x % 4, fragment_count = tile.hidden_size / 8;
  const WeightReader<kIsHalf> reader = {layer, layer.cell, unit, lane_in_group};
  uint4 fragments[kMaxFragments / 8];
  // Indices past the last fragment repeat it, so that no load is behind a branch.
  const auto get_index = [&](int iteration) {
    return get_min(8 * iteration + group, fragment_count - 1);
  };
  const auto pack = [&](auto read) { return make_fragments<kWarpSize, false>(fragments, read).x; };
  const float descale =
      is_backward ? pack([&](int iteration, int half) {
        return reader.read_backward(get_index(iteration), half, tile);
      })
                  : pack([&](int iteration, int half) {
                      return reader.template read_forward<false>(get_index(iteration), half);
                    });
#pragma unroll
  for (int iteration = 0; iteration < kMaxFragments / 8; ++iteration) {
    const int index = 8 * iteration + group;
    if (index < fragment_count) {
      packed.fragments[(index * tile.hidden_size + unit) * kTileRows + lane_in_group] =
          fragments[iteration];
    }
  }
  if (threadIdx.x % kWarpSize == 0) packed.descales[unit] = descale;
}

}  // namespace

PackedWeights pack_weights(const TensorCoreLayer& layer, TileConfig tile, bool is_backward,
                           Context& context) {
  if (tile.hidden_size <= kMaxUnpackedHidden) return {};
  const PackedWeights packed = {
      context.allocate_scratch<uint4>(tile.hidden_size / 8 * tile.hidden_size * kTileRows),
      context.allocate_scratch<float>(tile.hidden_size)};
  launch(layer.storage == Storage::kFloat32 ? tensor_core_pack_weights_kernel<false>
                                            : tensor_core_pack_weights_kernel<true>,
         {tile.hidden_size / kUnitsPerBlock, kUnitsPerBlock * kWarpSize}, context, layer, tile,
         is_backward, packed);
  return packed;
}

}  // namespace deepembed::cuda
