// AdamW on the CPU. Each task updates one contiguous range of the concatenated parameters.
#include "cpu/adam.h"

#include <cmath>
#include <numeric>

#include "cpu/entry_points.h"
#include "cpu/simd.h"
#include "cpu/tasks.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

class ParameterUpdater {
 public:
  ParameterUpdater(const AdamStep& args, const AdamParameter& parameter)
      : parameter_(parameter), coefficients_(AdamCoefficients::from_settings(args)) {
    coefficients_.decay = 1 - args.learning_rate * args.weight_decay;
    coefficients_.step_size = args.learning_rate / (1 - std::pow(args.beta1, parameter.step));
    coefficients_.second_moment_correction =
        1 / std::sqrt(1 - std::pow(args.beta2, parameter.step));
  }

  // `grads` holds the gradients of `range` only.
  __attribute__((noinline)) void operator()(Range range, const float* __restrict grads) const {
    float* first_moments = parameter_.moments + range.begin;
    update_values(coefficients_, parameter_.value + range.begin, first_moments,
                  first_moments + parameter_.size, grads, 1.0f, range.size());
  }

 private:
  const AdamParameter& parameter_;
  AdamCoefficients coefficients_;
};

// A large table's update is memory-bound, so its dense gradient is built one chunk at a time.
void update_table(const ParameterUpdater& update_range, const AdamParameter& table, Range range) {
  constexpr int64_t kChunkSize = 2048;
  const int64_t width = table.width, chunk_count = ceil_div(range.size(), kChunkSize);
  const auto for_each_overlap = [&](auto&& function) {
    for (int64_t grad_row = 0; grad_row < table.row_count; ++grad_row) {
      const int64_t row_offset = table.row_indices[grad_row] * width - range.begin;
      const int64_t begin = std::max<int64_t>(row_offset, 0);
      const int64_t end = std::min(row_offset + width, range.size());
      for (int64_t chunk = begin / kChunkSize; begin < end && chunk * kChunkSize < end; ++chunk) {
        function(chunk, grad_row);
      }
    }
  };
  // Groups the gradient rows by chunk. The counting sort is stable, so the sums are bit-identical
  // to those of the dense gradient.
  std::vector<int64_t> chunk_ends(chunk_count + 1);
  for_each_overlap([&](int64_t chunk, int64_t) { ++chunk_ends[chunk + 1]; });
  std::partial_sum(chunk_ends.begin(), chunk_ends.end(), chunk_ends.begin());
  std::vector<int64_t> sorted_grad_rows(chunk_ends.back());
  for_each_overlap(
      [&](int64_t chunk, int64_t grad_row) { sorted_grad_rows[chunk_ends[chunk]++] = grad_row; });

  alignas(64) float grads[kChunkSize] = {};
  for (int64_t chunk = 0, sorted_index = 0; chunk < chunk_count; ++chunk) {
    const int64_t start = range.begin + chunk * kChunkSize;
    const int64_t size = std::min(kChunkSize, range.end - start);
    const bool has_gradient = sorted_index < chunk_ends[chunk];
    for (; sorted_index < chunk_ends[chunk]; ++sorted_index) {
      const int64_t row_offset = table.row_indices[sorted_grad_rows[sorted_index]] * width - start;
      const int64_t begin = std::max<int64_t>(row_offset, 0);
      const int64_t end = std::min(row_offset + width, size);
      add_row(grads + begin,
              table.grad + sorted_grad_rows[sorted_index] * width + (begin - row_offset),
              end - begin);
    }
    update_range({start, start + size}, grads);
    if (has_gradient) std::fill_n(grads, kChunkSize, 0.0f);
  }
}

}  // namespace

void adam_step(const AdamStep& args, Context& context) {
  int64_t value_count = 0;
  for (const AdamParameter& parameter : args.parameters) value_count += parameter.size;
  run_ranges(context, value_count, 2, [&](Range range) {
    int64_t start = 0;
    for (const AdamParameter& parameter : args.parameters) {
      const Range local_range = {std::max<int64_t>(range.begin - start, 0),
                                 std::min(range.end - start, parameter.size)};
      start += parameter.size;
      if (local_range.size() <= 0) continue;
      const ParameterUpdater update_range(args, parameter);
      parameter.row_indices ? update_table(update_range, parameter, local_range)
                            : update_range(local_range, parameter.grad + local_range.begin);
    }
  });
}

}  // namespace deepembed::DEEPEMBED_ISA
