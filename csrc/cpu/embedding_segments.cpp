#include "cpu/embedding_segments.h"

#include <bit>
#include <numeric>

namespace deepembed::DEEPEMBED_ISA {
namespace {

constexpr int kMaxTileVectors = 8;
constexpr int64_t kPrefetchDistance = 16;  // in rows
constexpr int kMaxDigitBits = 11;
constexpr int64_t kMinRadixSortSize = 96;

// Sums the first kVectorCount * kWidth columns, in registers.
template <int kWidth, int kVectorCount, bool kHasWeights>
void sum_tile(const Segments segments, Range range, SourceRows source, float* target,
              int64_t target_stride, const int64_t* target_rows) {
  const int64_t end_position = segments.starts[range.end];
  int64_t position = segments.starts[range.begin];
  const auto prefetch_position = [&](int64_t position) __attribute__((always_inline)) {
    prefetch_row(source.data + segments.rows[position] * source.stride, kWidth * kVectorCount);
  };
  for (int64_t next = position; next < std::min(position + kPrefetchDistance, end_position);
       ++next) {
    prefetch_position(next);
  }
  for (int64_t offset = 0; offset < range.size(); ++offset) {
    typename FloatVector<kWidth>::Value sums[kVectorCount] = {};
    for (const int64_t end = segments.starts[range.begin + offset + 1]; position < end;
         ++position) {
      if (position + kPrefetchDistance < end_position)
        prefetch_position(position + kPrefetchDistance);
      const float* row = source.data + segments.rows[position] * source.stride;
      const float weight = kHasWeights ? segments.weights[position] : 1.0f;
#pragma GCC unroll 8
      for (int index = 0; index < kVectorCount; ++index) {
        sums[index] += weight * load<kWidth>(row + index * kWidth);
      }
    }
    float* target_row = target + (target_rows ? target_rows[offset] : offset) * target_stride;
#pragma GCC unroll 8
    for (int index = 0; index < kVectorCount; ++index) {
      store<kWidth>(target_row + index * kWidth, sums[index]);
    }
  }
}

// Covers the columns with tiles of kTileWidth, then of each smaller power of two.
template <int kTileWidth = kMaxTileVectors * kLanes>
void sum_tiles(const Segments& segments, Range range, SourceRows source, float* target,
               int64_t target_stride, const int64_t* target_rows) {
  constexpr int kWidth = std::min(kTileWidth, kLanes), kVectorCount = kTileWidth / kWidth;
  const auto sum = segments.weights ? sum_tile<kWidth, kVectorCount, true>
                                    : sum_tile<kWidth, kVectorCount, false>;
  for (; source.width >= kTileWidth; source.width -= kTileWidth) {
    sum(segments, range, source, target, target_stride, target_rows);
    source.data += kTileWidth;
    target += kTileWidth;
  }
  if constexpr (kTileWidth > 1) {
    if (source.width == 0) return;
    sum_tiles<kTileWidth / 2>(segments, range, source, target, target_stride, target_rows);
  }
}

// A stable sort by bits [first_bit, first_bit + bit_count). It may swap the two buffers.
void radix_sort(uint64_t*& entries, uint64_t*& spare_entries, int64_t count, int first_bit,
                int bit_count) {
  if (bit_count == 0) return;
  const int pass_count = ceil_div(bit_count, kMaxDigitBits);
  const int digit_bits = ceil_div(bit_count, pass_count);
  const uint64_t mask = (uint64_t{1} << digit_bits) - 1;
  for (int shift = first_bit; shift < first_bit + bit_count; shift += digit_bits) {
    const uint64_t* __restrict source = entries;
    uint64_t* __restrict target = spare_entries;
    int64_t starts[1 << kMaxDigitBits];
    std::fill_n(starts, mask + 1, 0);
    for (int64_t index = 0; index < count; ++index) ++starts[source[index] >> shift & mask];
    std::exclusive_scan(starts, starts + mask + 1, starts, int64_t{0});
    for (int64_t index = 0; index < count; ++index) {
      const uint64_t entry = source[index];
      target[starts[entry >> shift & mask]++] = entry;
    }
    std::swap(entries, spare_entries);
  }
}

}  // namespace

void sum_segments(const Segments& segments, Range range, SourceRows source, float* target,
                  int64_t target_stride, const int64_t* target_rows) {
  sum_tiles(segments, range, source, target, target_stride, target_rows);
}

SortedLookups::SortedLookups(Context& context, int64_t cardinality, int64_t capacity,
                             int64_t row_count, bool has_weights)
    : index_bits_(std::bit_width<uint64_t>(cardinality - 1)),
      payload_bits_(std::bit_width<uint64_t>(has_weights ? capacity : row_count)) {
  if (index_bits_ + payload_bits_ > 64) {
    throw std::invalid_argument(
        "the product of a table's cardinality and its lookup count must "
        "be below 2^63");
  }
  entries_ = context.allocate_scratch<uint64_t>(3 * (capacity + 1));
  spare_entries_ = entries_ + capacity + 1;
  indices = reinterpret_cast<int64_t*>(spare_entries_ + capacity + 1);
  if (has_weights) {
    weighted_rows_ = context.allocate_scratch<WeightedRow>(capacity);
    sorted_weights_ = context.allocate_scratch<float>(capacity);
  }
}

void SortedLookups::sort_entries() {
  const int64_t count = lookup_count;
  const int payload_bits = payload_bits_;
  if (count < kMinRadixSortSize) {
    std::sort(entries_, entries_ + count);  // stable, because the payloads ascend
  } else {
    radix_sort(entries_, spare_entries_, count, payload_bits, index_bits_);
  }
  // The payloads replace the entries, and the starts take the spare buffer.
  int64_t* const rows = reinterpret_cast<int64_t*>(entries_);
  int64_t* const starts = reinterpret_cast<int64_t*>(spare_entries_);
  int64_t* const distinct_indices = indices;
  int64_t distinct_count = 0, previous_index = -1;
  for (int64_t position = 0; position < count; ++position) {
    const uint64_t entry = rows[position];
    const int64_t index = entry >> payload_bits;
    rows[position] = entry & ((uint64_t{1} << payload_bits) - 1);
    // Written unconditionally, because a branch on a new index is unpredictable.
    starts[distinct_count] = position;
    distinct_indices[distinct_count] = index;
    distinct_count += index != previous_index;
    previous_index = index;
  }
  starts[distinct_count] = count;
  for (int64_t position = 0; weighted_rows_ && position < count; ++position) {
    const WeightedRow weighted_row = weighted_rows_[rows[position]];
    rows[position] = weighted_row.row;
    sorted_weights_[position] = weighted_row.weight;
  }
  segment_count = distinct_count;
  segments = {starts, rows, sorted_weights_};
}

Range SortedLookups::find_segments(Range lookups) const {
  const auto find_segment = [&](int64_t position) -> int64_t {
    return std::lower_bound(segments.starts, segments.starts + segment_count, position) -
           segments.starts;
  };
  return {find_segment(lookups.begin), find_segment(lookups.end)};
}

}  // namespace deepembed::DEEPEMBED_ISA
