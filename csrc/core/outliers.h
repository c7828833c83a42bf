// Causal detection of the outliers in one series.
//
// An outlier is far from its expected value, and has no precedent. Seasonal, regular and frequent
// spikes have precedents, and so does a level shift after its first steps.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

namespace deepembed::smoothing {

// A deviation of over this multiple of the typical nonzero |value| is extreme.
constexpr double kExtremeRatio = 5;
// The number of values that the expected error needs. `find_initial_outliers` checks these.
constexpr int kWarmupValueCount = 6;

class OutlierDetector {
 public:
  OutlierDetector(int64_t step_count, std::array<int64_t, 2> seasons)
      : seasons_(seasons), deviations_(step_count) {}

  // Records `deviation`, the value minus its expectation, and returns whether it is an outlier.
  bool check_deviation(int64_t step, double deviation, double tolerance, double typical_magnitude) {
    deviations_[step] = deviation;
    if (!(std::abs(deviation) > tolerance)) return false;
    const bool is_extreme = std::abs(deviation) > kExtremeRatio * typical_magnitude;
    return !has_seasonal_precedent(step) && !has_recent_precedents(step, is_extreme);
  }

  // Returns how many consecutive steps directly before `step` deviated as it does.
  int count_preceding_run(int64_t step, int max_count) const {
    int count = 0;
    while (count < max_count && is_precedent(step - 1 - count, step)) ++count;
    return count;
  }

 private:
  static constexpr double kMinPrecedentRatio = 1.0 / 3;
  // This many precedents within this many steps make an extreme deviation ordinary.
  static constexpr int kFrequentCount = 6, kFrequentStepCount = 60;
  // The same for a deviation that is not extreme.
  static constexpr int kRecurringCount = 3, kRecurringStepCount = 300;
  static constexpr int kMaxSearchStepCount = 1200;

  bool is_precedent(int64_t previous_step, int64_t step) const {
    return previous_step >= 0 &&
           deviations_[previous_step] / deviations_[step] >= kMinPrecedentRatio;
  }

  bool has_seasonal_precedent(int64_t step) const {
    for (const int64_t season : seasons_) {
      if (season == 1) continue;
      // A date drifts against a year of 52 weeks or 364 days.
      const int64_t max_shift = std::min<int64_t>(season / 50, 2);
      for (int64_t shift = -max_shift; shift <= max_shift; ++shift) {
        if (is_precedent(step - season + shift, step)) return true;
      }
    }
    return false;
  }

  // Whether the latest precedents are consecutive, evenly spaced or numerous.
  bool has_recent_precedents(int64_t step, bool is_extreme) const {
    std::array<int64_t, kFrequentCount> lags;
    int count = 0;
    for (int64_t lag = 1; lag <= std::min<int64_t>(step, kMaxSearchStepCount); ++lag) {
      if (is_precedent(step - lag, step)) lags[count++] = lag;
      if (count == kFrequentCount) break;
    }
    const auto repeats_interval = [&](int index) {
      return std::abs(lags[index] - lags[index - 1] - lags[0]) <= 0.15 * lags[0];
    };
    const bool is_level_shift = count >= 2 && lags[1] == 2 && !is_extreme;
    const bool is_regular = count >= 3 && lags[0] > 1 && repeats_interval(1) && repeats_interval(2);
    const bool is_frequent = count == kFrequentCount && lags.back() <= kFrequentStepCount;
    const bool is_recurring =
        count >= kRecurringCount && lags[kRecurringCount - 1] <= kRecurringStepCount && !is_extreme;
    return is_level_shift || is_regular || is_frequent || is_recurring;
  }

  std::array<int64_t, 2> seasons_;
  std::vector<double> deviations_;
};

struct InitialOutliers {
  int64_t end_step = 0;        // one past the last outlier, or 0 if there is none
  int64_t detection_step = 0;  // the last step that the detection read
};

// Finds extreme warm-up values, by comparison with the median of those and the next three values.
inline InitialOutliers find_initial_outliers(const double* values, int64_t step_count,
                                             double threshold) {
  constexpr size_t kCount = kWarmupValueCount + 3;
  std::array<int64_t, kCount> steps;
  size_t count = 0;
  for (int64_t step = 0; step < step_count && count < kCount; ++step) {
    if (!std::isnan(values[step])) steps[count++] = step;
  }
  if (count < kCount) return {};
  const auto compute_median = [&](auto transform) {
    std::array<double, kCount> samples;
    for (size_t index = 0; index < kCount; ++index)
      samples[index] = transform(values[steps[index]]);
    std::nth_element(samples.begin(), samples.begin() + kCount / 2, samples.end());
    return samples[kCount / 2];
  };
  const double median = compute_median([](double value) { return value; });
  const double error = compute_median([&](double value) { return std::abs(value - median); });
  const double tolerance = std::max(threshold * error, kExtremeRatio * std::abs(median));
  InitialOutliers result = {0, steps.back()};
  for (int index = 0; index < kWarmupValueCount && tolerance > 0; ++index) {
    if (std::abs(values[steps[index]] - median) > tolerance) result.end_step = steps[index] + 1;
  }
  return result;
}

}  // namespace deepembed::smoothing
