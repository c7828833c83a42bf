// The sizes at which the embedding op changes kernel or work division. They are estimates for an
// H100, not measurements. python_tests/parity/test_embedding_sizes.py covers both sides of each.
#pragma once

#include <cstdint>

namespace deepembed::cuda {

// Forward: up to this many output elements, a thread copies one row, which gives the lowest
// latency.
constexpr int64_t kMaxSingleRowOutputSize = 1 << 19;

// Backward: a table that fits in one block's shared memory is never sorted. Larger tables are
// sorted if the batch has more than kMaxScannedRows rows, or if it has more than kMinSortedRows and
// their blocks would together read more than kMaxScannedIndices indices.
constexpr int64_t kMinSortedRows = 1024;
constexpr int64_t kMaxScannedRows = 8192;
constexpr int64_t kMaxScannedIndices = 1 << 22;

// A slice whose rows have fewer than kMinWideRowBytes takes longer to schedule than to write. With
// more than kMaxNarrowSlices of them, the large tables are sorted whatever the batch.
constexpr int64_t kMinWideRowBytes = 8;
constexpr int64_t kMaxNarrowSlices = 4096;

// The float4 sums in a block's shared memory, where the device has room for them.
constexpr int64_t kMaxSliceVectors = 4096;

// A large table's slices are narrowed until a batch of equal indices would give one block at most
// this many vectors to add, but not below kMinSliceLanes vectors per row.
constexpr int64_t kMaxSkewedVectors = 8192;
constexpr int64_t kMinSliceLanes = 2;

// Blocks split the batch, at the cost of a grid barrier, if one would add more tiles than this.
constexpr int64_t kMaxUnsplitTiles = 2;

// The maximum number of sorted entries that one thread adds.
constexpr int64_t kMaxChunkSize = 64;

// The range of one sort, and the padding entries that cost as much as the launches of another.
// The emulator's are smaller, so that tests can exceed them.
#ifdef __CUDACC__
constexpr int64_t kMaxSortKeys = int64_t{1} << 32;
constexpr int64_t kMaxSortEntries = int64_t{1} << 30;
constexpr int64_t kMaxSortPadding = 1 << 19;
#else
constexpr int64_t kMaxSortKeys = 1 << 20;
constexpr int64_t kMaxSortEntries = 1 << 17;
constexpr int64_t kMaxSortPadding = 1 << 8;
#endif

}  // namespace deepembed::cuda
