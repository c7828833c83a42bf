// A thread copies one word of one source, as wide as that source's alignment allows. One extra
// block writes the step's learning rate, slot and seeds. Whichever block reads the cursor last
// advances it.
#include "cuda/arrival.cuh"
#include "cuda/entry_points.h"

namespace deepembed::cuda {
namespace {

constexpr int kMaxSourcesPerLaunch = 8;

struct SourceParams : GatherSource {
  int64_t words_per_sample;
  uint32_t first_block;
  int word_bytes;
};

struct GatherParams : StepInputs {
  bool advances_cursor;  // in the last launch only
  int source_count;
  SourceParams sources[kMaxSourcesPerLaunch];
};

DE_DEVICE bool is_in_range(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// The first row of the sample at `position` in the order, or -1 if any index is out of range.
DE_DEVICE int64_t find_first_row(const GatherParams& params, const SourceParams& source,
                                 int64_t position) {
  int64_t index = position;
  if (params.order) index = is_in_range(position, params.order_size) ? params.order[position] : -1;
  if (!is_in_range(index, source.sample_count)) return -1;
  if (source.starts) index = source.starts[index];
  return is_in_range(index, source.row_count - source.window_length + 1) ? index : -1;
}

template <class Word>
DE_DEVICE void copy_word(const SourceParams& source, int64_t row, int64_t word_index,
                         int64_t output_index, Word invalid_word) {
  const char* data = static_cast<const char*>(source.data);
  static_cast<Word*>(source.output)[output_index] =
      row < 0 ? invalid_word
              : reinterpret_cast<const Word*>(data + row * source.row_bytes)[word_index];
}

__global__ void DE_BLOCK_BOUNDS gather_batch_kernel(const __grid_constant__ GatherParams params) {
  StepCursor& cursor = *get_shared_memory<StepCursor>();
  if (threadIdx.x == 0) cursor = {params.cursor->step_index, params.cursor->order_offset};
  int source_index = 0;
  while (source_index + 1 < params.source_count &&
         blockIdx.x >= params.sources[source_index + 1].first_block) {
    ++source_index;
  }
  const SourceParams& source = params.sources[source_index];
  const int64_t output_index = int64_t{blockIdx.x - source.first_block} * kThreads + threadIdx.x;
  const bool is_active = output_index < params.batch_size * source.words_per_sample;
  const int64_t sample = is_active ? output_index / source.words_per_sample : 0;
  __syncthreads();

  const bool is_leader = params.advances_cursor && threadIdx.x == kThreads - 1;
  Arrival arrival(&params.cursor->arrival_count, gridDim.x);
  if (is_leader) arrival.arrive();

  if (is_active) {
    const int64_t row = find_first_row(params, source, cursor.order_offset + sample);
    const int64_t word_index = output_index - sample * source.words_per_sample;
    if (source.word_bytes == 16) {
      copy_word(source, row, word_index, output_index, make_longlong2(-1, -1));
    } else if (source.word_bytes == 8) {
      copy_word(source, row, word_index, output_index, int64_t{-1});
    } else if (source.word_bytes == 4) {
      copy_word(source, row, word_index, output_index, int32_t{-1});
    } else {
      copy_word(source, row, word_index, output_index, int8_t{-1});
    }
  }
  if (params.advances_cursor && blockIdx.x == gridDim.x - 1) {
    for (int64_t index = threadIdx.x; index < params.seed_count; index += kThreads) {
      params.seeds[index] = philox(*params.base_seed, index, cursor.step_index).low >> 1;
    }
    if (is_leader) {
      const int64_t slot = static_cast<uint64_t>(cursor.step_index) % params.slot_count;
      *params.slot = slot;
      *params.learning_rate = params.learning_rates[slot];
    }
  }
  if (is_leader && arrival.reset_if_last()) {
    params.cursor->step_index = cursor.step_index + 1;
    params.cursor->order_offset = cursor.order_offset + params.batch_size;
  }
}

int get_word_bytes(const GatherSource& source) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(source.data) |
                         reinterpret_cast<uintptr_t>(source.output) | source.row_bytes;
  return bits % 16 == 0 ? 16 : bits % 8 == 0 ? 8 : bits % 4 == 0 ? 4 : 1;
}

}  // namespace

void gather_batch(const GatherBatch& args, Context& context) {
  for (size_t first = 0; first < args.sources.size(); first += kMaxSourcesPerLaunch) {
    GatherParams params = {args};
    params.source_count = std::min<size_t>(args.sources.size() - first, kMaxSourcesPerLaunch);
    params.advances_cursor = first + params.source_count == args.sources.size();
    int64_t block_count = 0;
    for (int index = 0; index < params.source_count; ++index) {
      SourceParams& source = params.sources[index] = {args.sources[first + index]};
      source.word_bytes = get_word_bytes(source);
      source.words_per_sample = source.window_length * source.row_bytes / source.word_bytes;
      source.first_block = block_count;
      block_count += ceil_div(args.batch_size * source.words_per_sample, kThreads);
    }
    launch(gather_batch_kernel, {block_count + 1, kThreads, sizeof(StepCursor)}, context, params);
  }
}

}  // namespace deepembed::cuda
