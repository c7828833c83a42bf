// Turns torch's weight matrices into float16 A fragments, with a power-of-two scale for each unit.
// A narrow layer's kernel does so itself, which saves a launch. For a wider one, a launch
// beforehand does it once for all blocks, which then read half the bytes, coalesced.
#pragma once

#include "cuda/tensor_core_common.cuh"

namespace deepembed::cuda {

constexpr int kMaxUnpackedHidden = 64;

// The weights of MMA rows `group` and `group + 8`, which are halves 0 and 1, as one thread sees
// them. All give zero in the padding.
template <bool kIsHalf>
struct WeightReader {
  using Element = typename Codec<kIsHalf>::Element;
  const TensorCoreLayer& layer;
  CellType cell;
  int unit, lane_in_group;

  DE_DEVICE const Element* get_matrix(bool is_input_side) const {
    return static_cast<const Element*>(is_input_side ? layer.weight_ih : layer.weight_hh);
  }
  DE_DEVICE int count_columns(bool is_input_side) const {
    return is_input_side ? layer.input_size : layer.hidden_size;
  }
  DE_DEVICE bool is_vectorizable(bool is_input_side) const {
    return count_columns(is_input_side) % 4 == 0 &&
           reinterpret_cast<uintptr_t>(get_matrix(is_input_side)) % (4 * sizeof(Element)) == 0;
  }

  // A padding unit repeats the last real one. Zero weights would turn an infinite input into NaN.
  DE_DEVICE int get_gate_row(int weight_gate) const {
    const int hidden_size = layer.hidden_size;
    return weight_gate * hidden_size + get_min(unit, hidden_size - 1);
  }

  // Four consecutive columns of the row that feeds one of this unit's gates.
  template <bool kIsVectorized>
  DE_DEVICE float4 read_row(bool is_input_side, int gate, int column) const {
    const Codec<kIsHalf> codec = {layer.storage};
    const int weight_gate = get_weight_gate(cell, gate, is_input_side);
    const int column_count = count_columns(is_input_side);
    if (weight_gate < 0) return {};
    const Element* first =
        get_matrix(is_input_side) + get_gate_row(weight_gate) * column_count + column;
    float4 values;
    if constexpr (!kIsVectorized) {
      const auto load = [&](int offset) {
        return codec.load_if(column + offset < column_count, first, offset);
      };
      values = {load(0), load(1), load(2), load(3)};
    } else if constexpr (kIsHalf) {
      const uint2 bits =
          column < column_count ? __ldg(reinterpret_cast<const uint2*>(first)) : uint2{};
      values = {codec.decode(bits.x), codec.decode(bits.x >> 16), codec.decode(bits.y),
                codec.decode(bits.y >> 16)};
    } else {
      values = column < column_count ? __ldg(reinterpret_cast<const float4*>(first)) : float4{};
    }
    const float scale = get_gate_scale(cell, gate);
    return {values.x * scale, values.y * scale, values.z * scale, values.w * scale};
  }

  // Fragment `index` is [32-column chunk][k half][m], and MMA tile m holds gates 2m and 2m + 1. K
  // is permuted so that operands load 16 bytes at a time.
  template <bool kIsVectorized>
  DE_DEVICE float4 read_forward(int index, int half) const {
    const int column = index / 4 * 32 + lane_in_group * 8 + index / 2 % 2 * 4;
    return read_row<kIsVectorized>(false, index % 2 * 2 + half, column);
  }

  // K runs over the four gates of each source unit. Half 0 gives grad_h. Half 1 gives grad_input if
  // `tile` is fused, or else covers the second half of the source units.
  DE_DEVICE float4 read_backward(int index, int half, TileConfig tile) const {
    const Codec<kIsHalf> codec = {layer.storage};
    const bool is_input_side = tile.is_fused && half;
    const int hidden_size = layer.hidden_size, column_count = count_columns(is_input_side);
    const int source_unit = index / 2 * 8 + lane_in_group * 2 + index % 2 +
                            (tile.is_fused ? 0 : half * int(tile.hidden_size) / 2);
    const auto load = [&](int gate) {
      const int weight_gate = get_weight_gate(cell, gate, is_input_side);
      return codec.load_if(weight_gate >= 0 && source_unit < hidden_size && unit < column_count,
                           get_matrix(is_input_side),
                           (weight_gate * hidden_size + source_unit) * column_count + unit);
    };
    return {load(0), load(1), load(2), load(3)};
  }
};

// Fills `fragments` from read(index, half), where kLaneCount adjacent lanes share a unit. Returns
// the factors that undo the scales of the two halves, which are equal unless kScalesHalvesApart.
template <int kLaneCount, bool kScalesHalvesApart, int kCount, class Read>
DE_DEVICE float2 make_fragments(uint4 (&fragments)[kCount], Read read) {
  float4 values[kCount][2];
  float maxima[2] = {};
#pragma unroll
  for (int index = 0; index < 2 * kCount; ++index) {
    float& maximum = maxima[kScalesHalvesApart ? index % 2 : 0];
    values[index / 2][index % 2] = read(index / 2, index % 2);
    maximum = fmaxf(maximum, compute_max_magnitude(values[index / 2][index % 2]));
  }
  const float top_scale = compute_range_scale(reduce_max<1, kLaneCount>(maxima[0]));
  const float bottom_scale =
      kScalesHalvesApart ? compute_range_scale(reduce_max<1, kLaneCount>(maxima[1])) : top_scale;
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    const float4 top = values[index][0], bottom = values[index][1];
    fragments[index] = {pack_halves(top.x * top_scale, top.y * top_scale),
                        pack_halves(bottom.x * bottom_scale, bottom.y * bottom_scale),
                        pack_halves(top.z * top_scale, top.w * top_scale),
                        pack_halves(bottom.z * bottom_scale, bottom.w * bottom_scale)};
  }
  return {invert_power_of_two(top_scale), invert_power_of_two(bottom_scale)};
}

struct PackedWeights {
  uint4* fragments;  // [padded hidden / 8, cells]
  float* descales;   // [padded hidden]

  // Returns the factor that undoes the scale.
  template <class Config>
  DE_DEVICE float load(uint4 (&result)[Config::kFragments]) const {
    const int cell = Config::get_cell();
#pragma unroll
    for (int index = 0; index < Config::kFragments; ++index) {
      result[index] = fragments[index * Config::kCells + cell];
    }
    return descales[cell / kTileRows];
  }
};

// Null up to kMaxUnpackedHidden.
PackedWeights pack_weights(const TensorCoreLayer& layer, TileConfig tile, bool is_backward,
                           Context& context);

}  // namespace deepembed::cuda
