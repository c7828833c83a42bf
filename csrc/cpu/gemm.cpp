#include "cpu/gemm.h"

#include <utility>

#include "cpu/tasks.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

// Keeps a panel of B in the L1 cache, and limits the rounding error of float32 sums.
constexpr int64_t kBlockK = 256;

// Computes kRowCount rows, from `row`, and kVectorCount vectors of the result. The vectors lie in
// one panel, or in several if there are few rows.
template <int kRowCount, int kVectorCount>
DE_INLINE void multiply_tile(const GemmArgs& panel, int64_t row) {
  Vec sums[kRowCount][kVectorCount] = {};
  const int64_t row_stride = panel.a.stride;
  const int64_t a_step = panel.a.k_stride, b_step = panel.b.k_stride;
  const float* a = panel.a.data + row * row_stride;
  const float* b = panel.b.data;
  const int64_t panel_stride = panel.b.panel_stride;
  // With a large k, the result's cache lines arrive before the sums are complete.
  for (int tile_row = 0; tile_row < kRowCount && panel.k > 64; ++tile_row) {
    for (int column = 0; column < kVectorCount * kLanes; column += 16) {
      __builtin_prefetch(panel.result + (row + tile_row) * panel.result_stride + column);
    }
  }
#pragma GCC unroll 2
  for (int64_t remaining = panel.k; remaining > 0; --remaining) {
    Vec b_values[kVectorCount];
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectorCount; ++vector) {
      b_values[vector] =
          load(b + vector / kTileVectors * panel_stride + vector % kTileVectors * kLanes);
    }
#pragma GCC unroll 6
    for (int tile_row = 0; tile_row < kRowCount; ++tile_row) {
      const Vec a_value = broadcast(a[tile_row * row_stride]);
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectorCount; ++vector) {
        sums[tile_row][vector] += a_value * b_values[vector];
      }
    }
    a += a_step;
    b += b_step;
  }
  const auto for_each_sum = [&](auto&& action) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int index = 0; index < kRowCount * kVectorCount; ++index) {
      action(sums[index / kVectorCount][index % kVectorCount], row + index / kVectorCount,
             index % kVectorCount * kLanes);
    }
  };
  if (const float* addend = panel.addend) {
    const int64_t stride = panel.addend_stride;
    for_each_sum([&](Vec& sum, int64_t result_row, int column) {
      sum += load(addend + result_row * stride + column);
    });
  }
  if (panel.applies_relu) for_each_sum([](Vec& sum, int64_t, int) { sum = relu(sum); });
  float* result = panel.result;
  const int64_t stride = panel.result_stride;
  for_each_sum([&](Vec& sum, int64_t result_row, int column) {
    store(result + result_row * stride + column, sum);
  });
}

template <int kVectorCount, int kRowCount = kTileRows>
DE_INLINE void multiply_short_tile(const GemmArgs& panel, int64_t row, int64_t row_count) {
  if constexpr (kRowCount > 1) {
    if (row_count < kRowCount) {
      return multiply_short_tile<kVectorCount, kRowCount - 1>(panel, row, row_count);
    }
  }
  multiply_tile<kRowCount, kVectorCount>(panel, row);
}

template <int kVectorCount = kTileVectors>
void multiply_full_vectors(const GemmArgs& panel) {
  if constexpr (kVectorCount > 1) {
    if (panel.n <= (kVectorCount - 1) * kLanes) {
      return multiply_full_vectors<kVectorCount - 1>(panel);
    }
  }
  for (int64_t row = 0; row < panel.m;) {
    // A last tile of few rows would be latency-bound, so the last two tiles are split evenly.
    const int64_t remaining_rows = panel.m - row;
    const int64_t row_count = remaining_rows >= 2 * kTileRows ? kTileRows
                              : remaining_rows > kTileRows    ? remaining_rows / 2
                                                              : remaining_rows;
    if (panel.prefetcher) panel.prefetcher->advance(row_count * panel.k * kVectorCount * kLanes);
    multiply_short_tile<kVectorCount>(panel, row, row_count);
    row += row_count;
  }
}

// A panel that ends inside a vector goes through a buffer, so that nothing past it is touched.
void multiply_partial_vector(GemmArgs panel) {
  constexpr int64_t kChunkRows = 4 * kTileRows;
  alignas(64) float buffer[kChunkRows * kPanelWidth], bias[kPanelWidth];
  const bool has_matrix_addend = panel.addend && panel.addend_stride;
  if (panel.addend && !has_matrix_addend) {
    copy_padded(bias, panel.addend, panel.n);
    panel.addend = bias;
  }
  if (panel.pads_result && !has_matrix_addend) return multiply_full_vectors(panel);
  for (int64_t first_row = 0; first_row < panel.m; first_row += kChunkRows) {
    GemmArgs chunk = panel;
    chunk.m = std::min(kChunkRows, panel.m - first_row);
    chunk.a.data += first_row * panel.a.stride;
    chunk.result = buffer;
    chunk.result_stride = kPanelWidth;
    if (has_matrix_addend) chunk.accumulate_into_result();
    for (int64_t row = 0; has_matrix_addend && row < chunk.m; ++row) {
      copy_padded(buffer + row * kPanelWidth,
                  panel.addend + (first_row + row) * panel.addend_stride, panel.n);
    }
    multiply_full_vectors(chunk);
    copy_rows(panel.result + first_row * panel.result_stride, panel.result_stride, buffer,
              kPanelWidth, chunk.m, panel.pads_result ? pad_to_vector(panel.n) : panel.n);
  }
}

template <int kFirstLane, class Row, size_t... kLane>
DE_INLINE Row interleave_lanes(Row a, Row b, std::index_sequence<kLane...>) {
  return Row{(kLane % 2 ? b : a)[kFirstLane + kLane / 2]...};
}

// Vectorizes along k, because with so few columns most lanes would be unused.
void multiply_narrow(const GemmArgs& panel) {
  const int64_t last_k = panel.k - kLanes, aligned_k = (panel.k - 1) / kLanes * kLanes;
  Vec lane_indices;
  for (int lane = 0; lane < kLanes; ++lane) lane_indices[lane] = lane;
  const auto is_unsummed =
      lane_indices >= broadcast(aligned_k - last_k);  // the last vector overlaps the one before
  for (int64_t column = 0; column < panel.n; ++column) {
    float b_column[kBlockK];
    for (int64_t k = 0; k < panel.k; ++k) {
      b_column[k] = panel.b.data[k * panel.b.k_stride + column];
    }
    for (int64_t first_row = 0; first_row < panel.m; first_row += kLanes) {
      const int64_t row_count = std::min<int64_t>(kLanes, panel.m - first_row);
      Vec sums[kLanes];
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) {
        const float* a_row =
            panel.a.data + (first_row + std::min<int64_t>(row, row_count - 1)) * panel.a.stride;
        sums[row] = is_unsummed ? load(a_row + last_k) * load(b_column + last_k) : Vec{};
        for (int64_t k = 0; k < aligned_k; k += kLanes) {
          sums[row] += load(a_row + k) * load(b_column + k);
        }
      }
#pragma GCC unroll 4
      for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
        for (int row = 0; row < half; ++row) {
          constexpr auto kLaneIndices = std::make_index_sequence<kLanes>();
          sums[row] = interleave_lanes<0>(sums[row], sums[row + half], kLaneIndices) +
                      interleave_lanes<kLanes / 2>(sums[row], sums[row + half], kLaneIndices);
        }
      }
      float totals[kLanes];
      store(totals, sums[0]);
      for (int64_t row = first_row; row < first_row + row_count; ++row) {
        panel.result[row * panel.result_stride + column] =
            totals[row - first_row] +
            (panel.addend ? panel.addend[row * panel.addend_stride + column] : 0);
      }
    }
  }
}

// Transposes kSize rows of `column_count` floats into kSize adjacent columns of `target`.
template <int kSize>
void transpose_rows(const float* const* rows, int64_t column_count, float* target, int64_t stride) {
  if constexpr (kSize < 4) {
    for (int64_t column = 0; column < column_count; ++column) {
      for (int row = 0; row < kSize; ++row) target[column * stride + row] = rows[row][column];
    }
  } else if (column_count < kSize) {
    for (int row = 0; row < kSize; row += kSize / 2) {
      transpose_rows<kSize / 2>(rows + row, column_count, target + row, stride);
    }
  } else {
    using Row = VectorOf<float, kSize>;
    for (int64_t next_column = 0; next_column < column_count; next_column += kSize) {
      const int64_t column =
          std::min(next_column, column_count - kSize);  // the last tile may overlap
      Row tile[kSize], interleaved[kSize];
#pragma GCC unroll 16
      for (int row = 0; row < kSize; ++row) {
        std::memcpy(&tile[row], rows[row] + column, sizeof(Row));
      }
      // Each interleaving of the upper and lower rows swaps one bit of the row and column indices.
#pragma GCC unroll 4
      for (int bit = 1; bit < kSize; bit *= 2) {
#pragma GCC unroll 8
        for (int row = 0; row < kSize / 2; ++row) {
          const Row upper = tile[row], lower = tile[row + kSize / 2];
          interleaved[2 * row] =
              interleave_lanes<0>(upper, lower, std::make_index_sequence<kSize>());
          interleaved[2 * row + 1] =
              interleave_lanes<kSize / 2>(upper, lower, std::make_index_sequence<kSize>());
        }
#pragma GCC unroll 16
        for (int row = 0; row < kSize; ++row) tile[row] = interleaved[row];
      }
#pragma GCC unroll 16
      for (int row = 0; row < kSize; ++row) {
        std::memcpy(target + (column + row) * stride, &tile[row], sizeof(Row));
      }
    }
  }
}

template <int kSize = kLanes>
void transpose_in_strips(const float* source, int64_t source_stride, int64_t row_count,
                         int64_t column_count, float* target, int64_t target_stride) {
  if constexpr (kSize > 1) {
    if (row_count < kSize) {
      return transpose_in_strips<kSize / 2>(source, source_stride, row_count, column_count, target,
                                            target_stride);
    }
  }
  for (int64_t next_row = 0; next_row < row_count; next_row += kSize) {
    const int64_t first_row = std::min(next_row, row_count - kSize);
    const float* strip[kSize];
    for (int row = 0; row < kSize; ++row) strip[row] = source + (first_row + row) * source_stride;
    transpose_rows<kSize>(strip, column_count, target + first_row, target_stride);
  }
}

// Packs the panel at (k, column) of the unpacked matrix `source` into `buffer`.
MatrixB pack_panel(const GemmArgs& panel, MatrixB source, int64_t k, int64_t column,
                   float* buffer) {
  const int64_t width = pad_to_vector(panel.n);
  if (source.stride == 1) {
    const float* first = source.data + k * source.k_stride + column;
    for (int64_t row = 0; row < panel.k; ++row) {
      copy_padded(buffer + row * width, first + row * source.k_stride, panel.n);
    }
  } else {
    if (panel.n < width) std::fill_n(buffer, panel.k * width, 0.0f);
    transpose(source.data + column * source.stride + k, source.stride, panel.n, panel.k, buffer,
              width);
  }
  return MatrixB::from_panels(buffer, width);
}

// With few rows, a tile must span several panels to hide the multiply-add latency. Returns the
// number of columns computed, which is 0 if no tile shape applies.
int64_t multiply_few_rows(const GemmArgs& panel, int64_t remaining_columns) {
  const auto try_tile = [&]<int kRowCount, int kVectorCount>() {
    if (panel.m != kRowCount || remaining_columns < kVectorCount * kLanes) return 0;
    multiply_tile<kRowCount, kVectorCount>(panel, 0);
    return kVectorCount * kLanes;
  };
  return try_tile.operator()<1, 8>() + try_tile.operator()<2, 4>();
}

void multiply_panels(const GemmArgs& args, Range panels) {
  alignas(64) float buffer[kBlockK * kPanelWidth];
  GemmArgs panel = args;
  for (int64_t k = 0; k < args.k; k += kBlockK) {
    panel.k = std::min(kBlockK, args.k - k);
    panel.a.data = args.a.data + k * args.a.k_stride;
    panel.applies_relu = args.applies_relu && k + panel.k == args.k;
    const int64_t end = std::min(panels.end * kPanelWidth, args.n);
    for (int64_t column = panels.begin * kPanelWidth; column < end; column += kPanelWidth) {
      panel.n = std::min<int64_t>(kPanelWidth, args.n - column);
      if (args.b.is_packed()) {
        panel.b.data = args.b.data + args.b.get_offset(k, column);
      } else {
        panel.b = pack_panel(panel, args.b, k, column, buffer);
      }
      panel.result = args.result + column;
      if (k > 0) {
        panel.accumulate_into_result();
      } else if (args.addend) {
        panel.addend = args.addend + column;
      }
      if (args.m <= 2 && args.b.is_packed()) {
        if (const int64_t processed_count = multiply_few_rows(panel, end - column)) {
          column += processed_count - kPanelWidth;
          continue;
        }
      }
      if (panel.n <= kMaxNarrowColumns && panel.k >= 2 * kLanes && panel.m >= kLanes &&
          panel.a.k_stride == 1 && !args.pads_result && !args.applies_relu) {
        multiply_narrow(panel);
      } else {
        panel.n % kLanes ? multiply_partial_vector(panel) : multiply_full_vectors(panel);
      }
    }
  }
}

void multiply_range(const GemmArgs& args, Range rows, Range panels) {
  // With a small k, the stores to the result dominate, and are fastest a few rows at a time.
  const bool has_small_k = args.k <= 64 && args.b.is_packed() && args.n > 256;
  const int64_t block_rows = has_small_k ? 2 * kTileRows : kRowBlock;
  for (int64_t row = rows.begin; row < rows.end;) {
    GemmArgs chunk = args;
    chunk.m = rows.end - row < block_rows * 3 / 2 ? rows.end - row : block_rows;
    chunk.a.data += row * args.a.stride;
    chunk.result += row * args.result_stride;
    if (chunk.addend) chunk.addend += row * args.addend_stride;
    multiply_panels(chunk, panels);
    row += chunk.m;
  }
}

std::pair<float*, MatrixB> allocate_packed(Context& context, int64_t k_size, int64_t column_count) {
  const int64_t stride = std::min<int64_t>(kPanelWidth, pad_to_vector(column_count));
  float* data =
      context.allocate_scratch<float>(ceil_div(column_count, kPanelWidth) * k_size * stride);
  return {data, MatrixB::from_panels(data, stride, k_size * stride)};
}

}  // namespace

void gemm(const GemmArgs& args) {
  multiply_range(args, {0, args.m}, {0, ceil_div(args.n, kPanelWidth)});
}

void parallel_gemm(const GemmArgs& args, Context& context) {
  const Range rows = {0, args.m}, panels = {0, ceil_div(args.n, kPanelWidth)};
  if (args.m > kRowBlock) {
    run_ranges(context, rows.size(), panels.size() * args.k,
               [&](Range chunk) { multiply_range(args, chunk, panels); });
  } else {
    run_ranges(context, panels.size(), std::max<int64_t>(args.m, kTileRows) * args.k,
               [&](Range chunk) { multiply_range(args, rows, chunk); });
  }
}

MatrixB pack_rows(Context& context, int64_t k_size, int64_t column_count,
                  const VectorSource& source) {
  float* data;
  MatrixB packed;
  std::tie(data, packed) = allocate_packed(context, k_size, column_count);
  run_ranges(context, k_size, column_count / 2, [&](Range range) {
    for (int64_t row = range.begin; row < range.end; ++row) {
      const float* values = source(row);
      for (int64_t column = 0; column < column_count; column += kPanelWidth) {
        copy_padded(data + packed.get_offset(row, column), values ? values + column : nullptr,
                    std::min<int64_t>(kPanelWidth, column_count - column));
      }
    }
  });
  return packed;
}

MatrixB pack_columns(Context& context, int64_t k_size, int64_t column_count,
                     const VectorSource& source) {
  float* data;
  MatrixB packed;
  std::tie(data, packed) = allocate_packed(context, k_size, column_count);
  const float* zeros = std::fill_n(context.allocate_scratch<float>(k_size), k_size, 0.0f) - k_size;
  run_ranges(context, ceil_div(column_count, kPanelWidth), k_size * kPanelWidth, [&](Range panels) {
    const int64_t end = std::min(panels.end * kPanelWidth, pad_to_vector(column_count));
    for (int64_t column = panels.begin * kPanelWidth; column < end; column += kLanes) {
      const float* strip[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* values = column + lane < column_count ? source(column + lane) : nullptr;
        strip[lane] = values ? values : zeros;
      }
      transpose_rows<kLanes>(strip, k_size, data + packed.get_offset(0, column), packed.k_stride);
    }
  });
  return packed;
}

void transpose(const float* source, int64_t source_stride, int64_t row_count, int64_t column_count,
               float* target, int64_t target_stride) {
  transpose_in_strips(source, source_stride, row_count, column_count, target, target_stride);
}

}  // namespace deepembed::DEEPEMBED_ISA
