// Exponential smoothing of one series, which gives the Forecaster its baseline.
//
// The state at a step depends only on that step and previous ones, so one pass serves every cutoff.
// No parameter is fitted: means with several half-lives are weighted by their recent errors.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/outliers.h"

namespace deepembed::smoothing {

constexpr double kMissing = std::numeric_limits<double>::quiet_NaN();
// Half-lives. Those of levels are in steps, and the others in seasons.
constexpr std::array kLevelHalfLives = {0.3, 1.0, 2.5, 6.0, 15.0, 40.0};
constexpr std::array kDriftHalfLives = {1.0 / 3, 2.0, 20.0};
constexpr std::array kPatternHalfLives = {6.0, 1.5};
constexpr std::array kPhaseHalfLives = {2.0, 8.0};
// As in the Theta method, at least half of the long-run drift is carried forward.
constexpr double kMinDriftFraction = 0.5;
// The level whose residuals show how much of the drift has persisted.
constexpr size_t kDriftLevelIndex = 4;
// More drift is carried forward if it leaves under this fraction of their squares unexplained, and
// all of it at a third of this fraction.
constexpr double kMaxUnexplainedFraction = 0.15;
// Above this fraction of zeros, a series is intermittent.
constexpr double kIntermittentZeroFraction = 0.25;
// A series that has never decreased may jump up by this fraction of its magnitude.
constexpr double kMaxCounterJumpRatio = 0.5;

// The fields of `Smoother` in analytics/forecasting/smoother.py, which describes them.
struct Options {
  double outlier_threshold;
  bool replaces_only_extremes;
  double max_drift_fraction;
  bool bridges_gaps;
  double min_counter_increases;
};

// The state at one step. Float fields in the series' unit are divided by `error`, and `levels` and
// `phase_means` are offsets from `level`.
struct State {
  double value;             // the input, or its expectation if it is an outlier
  double floor;             // the lower bound of forecasts: the value of a counter, 0 or -infinity
  double level;             // without the seasonal pattern; NaN before the first value
  double error;             // the typical one-step error
  float size;               // the typical |value|
  float patterns[2];        // the seasonal fraction of `size`, at the phase of half a season ago
  float phase_means[2][2];  // of this step's phase, in the first and the second season
  float residual;           // this step's one-step error
  float drift_fraction;     // the fraction of the long-run drift that is carried forward
  float discarded_step_count;  // the leading steps that are ignored because of an outlier
  float missing_step_count;    // steps since the latest value
  float levels[6];
  float drifts[3];
  float strength;  // the pattern's regression slope on its previous estimate, in [0, 1]
  float gain;      // the fraction of a residual that is added to the level
  float summary_features[5];
};

// An exponentially weighted mean that skips NaN, and is NaN until it has had a value.
class ExponentialMean {
 public:
  explicit ExponentialMean(double half_life = 1) : decay_(std::exp2(-1 / half_life)) {}

  double add_value(double value, double weight = 1) {
    weight_ = std::max(weight_ * decay_, 1e-100);
    if (!std::isnan(value)) {
      weight_ += weight;
      mean_ = std::isnan(mean_) ? value : mean_ + (value - mean_) * weight / weight_;
    }
    return mean_;
  }
  double operator*() const { return mean_; }
  double get_gain() const { return 1 - decay_; }

 private:
  double decay_, weight_ = 0, mean_ = kMissing;
};

inline double replace_non_finite(double value, double fallback) {
  return std::isfinite(value) ? value : fallback;
}

template <size_t kCount>
std::array<ExponentialMean, kCount> make_means(const std::array<double, kCount>& half_lives,
                                               double unit = 1) {
  std::array<ExponentialMean, kCount> result;
  for (size_t index = 0; index < kCount; ++index) {
    result[index] = ExponentialMean(half_lives[index] * unit);
  }
  return result;
}

// The mean and the mean absolute value over a sliding window of one season.
class SeasonWindow {
 public:
  void slide_window(double new_value, double oldest_value) {
    accumulate(new_value, 1);
    accumulate(oldest_value, -1);
    if (nonzero_count_ == 0) sum_ = magnitude_sum_ = 0;  // discards accumulated rounding error
  }
  double get_mean() const { return present_count_ ? sum_ / present_count_ : kMissing; }
  double get_mean_magnitude() const {
    return present_count_ ? magnitude_sum_ / present_count_ : kMissing;
  }

 private:
  void accumulate(double value, int sign) {
    if (std::isnan(value)) return;
    sum_ += sign * value;
    magnitude_sum_ += sign * std::abs(value);
    present_count_ += sign;
    nonzero_count_ += sign * (value != 0);
  }

  double sum_ = 0, magnitude_sum_ = 0;
  int64_t present_count_ = 0, nonzero_count_ = 0;
};

inline void smooth_values(const double* values, int64_t step_count, std::array<int64_t, 2> seasons,
                          const Options& options, State* states) {
  const int64_t season = seasons[0], half_season = season / 2;
  const double season_steps = std::max<int64_t>(season, 4);
  const auto get_value = [&](int64_t step) { return step < 0 ? kMissing : states[step].value; };

  OutlierDetector detector(step_count, seasons);
  SeasonWindow last_season;
  std::vector patterns(std::min(season, step_count), make_means(kPatternHalfLives));
  std::array phase_means = {
      std::vector(std::min(seasons[0], step_count), make_means(kPhaseHalfLives)),
      std::vector(std::min(seasons[1], step_count), make_means(kPhaseHalfLives))};
  auto raw_levels = make_means(kLevelHalfLives), pattern_levels = raw_levels,
       mean_steps = raw_levels;
  auto drifts = make_means(kDriftHalfLives, season_steps);
  std::array<ExponentialMean, 6> errors;
  errors.fill(ExponentialMean(3 * season_steps));
  std::array<double, 6> levels;
  levels.fill(kMissing);
  ExponentialMean magnitude(season_steps / 2), pattern_covariance(6 * season_steps),
      pattern_variance(6 * season_steps), mean_abs_drift(20 * season_steps);
  ExponentialMean seasonal_error(6 * season_steps), recent_error(season_steps / 3);
  ExponentialMean nonzero_magnitude(3 * season_steps), squared_change(20 * season_steps),
      squared_drift_error(20 * season_steps);
  double average = kMissing, level = kMissing, error = kMissing;
  double last_value = kMissing, last_average = kMissing;
  double drift = 0, drift_fraction = kMinDriftFraction;
  int64_t present_count = 0, zero_count = 0, increase_count = 0;
  int64_t last_step = 0, last_average_step = 0;
  int outlier_run_length = 0;
  bool never_negative = true, never_decreased = true;

  for (int64_t step = 0; step < step_count; ++step) {
    double value = values[step];
    const double previous_average = average;
    const double elapsed = step - last_step;
    // The drift since the last value, which is not an error of the level.
    const double expected_change = drift_fraction * drift * elapsed;
    int confirmed_count = 0;
    if (present_count >= kWarmupValueCount) {
      const State& previous = states[step - 1];
      const double expected =
          level + expected_change +
          previous.strength * replace_non_finite(*patterns[step % season][0], 0) * *magnitude;
      // The typical magnitude is NaN in an all-zero series, whose first demand is no outlier.
      const double typical = *nonzero_magnitude;
      double min_ratio = never_decreased && value > last_value ? kMaxCounterJumpRatio : 0;
      if (options.replaces_only_extremes ||
          zero_count > kIntermittentZeroFraction * present_count) {
        min_ratio = kExtremeRatio;
      }
      const double expected_error = error * std::sqrt(1 + (elapsed - 1) * previous.gain);
      const double tolerance =
          std::max(min_ratio * typical, options.outlier_threshold * (expected_error + 1e-300));
      if (detector.check_deviation(step, value - expected, tolerance, typical)) {
        value = std::max(expected, previous.floor);
        outlier_run_length += 1;
      } else {
        confirmed_count = detector.count_preceding_run(step, outlier_run_length);
        outlier_run_length = 0;
      }
    }
    State& state = states[step] = {};
    state.value = value;
    if (!std::isnan(value)) {
      present_count += 1;
      zero_count += value == 0;
      increase_count += value > last_value;
      never_negative &= value >= 0;
      never_decreased &= !(value < last_value);
      last_value = value;
      last_step = step;
    }
    nonzero_magnitude.add_value(value == 0 ? kMissing : std::abs(value));
    magnitude.add_value(std::abs(value));
    last_season.slide_window(value, get_value(step - season));
    average = step + 1 < season ? kMissing : last_season.get_mean();

    // The pattern is measured against a centered moving average, so it lags by half a season.
    if (step >= half_season && season > 1) {
      const double trend = season % 2 ? average : (average + previous_average) / 2;
      const double seasonal_ratio = replace_non_finite(
          (get_value(step - half_season) - trend) / last_season.get_mean_magnitude(), kMissing);
      auto& phase_state = patterns[(step - half_season) % season];
      pattern_covariance.add_value(seasonal_ratio * *phase_state[0]);
      pattern_variance.add_value(std::isnan(seasonal_ratio) ? kMissing
                                                            : *phase_state[0] * *phase_state[0]);
      for (int index = 0; index < 2; ++index) {
        state.patterns[index] = replace_non_finite(phase_state[index].add_value(seasonal_ratio), 0);
      }
    }
    const double strength =
        std::clamp(replace_non_finite(*pattern_covariance / *pattern_variance, 0.5), 0.0, 1.0);
    const double pattern = replace_non_finite(*patterns[step % season][0], 0) * *magnitude;
    const double adjusted = value - strength * pattern;
    // The change over a gap counts as that many equal changes.
    const double interval =
        options.bridges_gaps ? std::max<int64_t>(step - last_average_step, 1) : 1;
    const double change =
        (average - (options.bridges_gaps ? last_average : previous_average)) / interval;
    if (!std::isnan(average)) {
      last_average = average;
      last_average_step = step;
    }
    // Compares the change from a slow level with the drift's prediction of it.
    const double actual_change =
        adjusted - (*raw_levels[kDriftLevelIndex] - strength * *pattern_levels[kDriftLevelIndex]);
    const double drift_error = actual_change - drift * (step - *mean_steps[kDriftLevelIndex]);
    squared_change.add_value(actual_change * actual_change);
    squared_drift_error.add_value(drift_error * drift_error);
    // The second term withholds the evidence of a few values.
    const double unexplained = *squared_drift_error / *squared_change + 1.0 / present_count;
    const double persistence =
        replace_non_finite(1.5 * (1 - unexplained / kMaxUnexplainedFraction), 0);
    drift_fraction =
        std::lerp(kMinDriftFraction, options.max_drift_fraction, std::clamp(persistence, 0.0, 1.0));
    for (ExponentialMean& mean : drifts) mean.add_value(change, interval);
    mean_abs_drift.add_value(std::abs(change), interval);
    drift = replace_non_finite(*drifts[2], 0);

    const double detrended = adjusted - (options.bridges_gaps ? expected_change : 0);
    state.residual = replace_non_finite((detrended - level) / error, 0);
    recent_error.add_value(std::abs(detrended - level));
    seasonal_error.add_value(std::abs(value - get_value(step - season)));
    double min_error = std::numeric_limits<double>::max();
    std::array<double, 6> level_errors;
    for (size_t index = 0; index < levels.size(); ++index) {
      // The values that were replaced before a level shift was confirmed now count as this one.
      for (int repeat = 0; repeat < confirmed_count; ++repeat) {
        errors[index].add_value(std::abs(detrended - levels[index]));
        const double previous_mean = *raw_levels[index];
        levels[index] += raw_levels[index].add_value(value) - previous_mean;
      }
      // After one value there is no error yet, so a fraction of the magnitude is used instead.
      level_errors[index] = replace_non_finite(
          errors[index].add_value(std::abs(detrended - levels[index])), 0.2 * *magnitude);
      level_errors[index] += 1e-12 * *magnitude;
      min_error = std::min(min_error, level_errors[index]);
      const double mean_step = mean_steps[index].add_value(std::isnan(value) ? kMissing : step);
      const double lag = options.bridges_gaps
                             ? last_step - mean_step
                             : std::min(1 / raw_levels[index].get_gain() - 1, step / 2.0);
      levels[index] =
          raw_levels[index].add_value(value) + drift_fraction * drift * lag -
          strength * pattern_levels[index].add_value(std::isnan(value) ? kMissing : pattern);
    }
    double weight_sum = 0, offset = 0, gain = 0;
    error = 0;
    for (size_t index = 0; index < levels.size(); ++index) {
      double weight = level_errors[index] > min_error ? min_error / level_errors[index] : 1;
      for (int squarings = 0; squarings < 3; ++squarings) weight *= weight;
      weight_sum += weight;
      offset += weight * (levels[index] - levels[0]);
      error += weight * level_errors[index];
      gain += weight * raw_levels[index].get_gain();
    }
    state.level = level = levels[0] + offset / weight_sum;
    state.error = error /= weight_sum;
    state.gain = gain / weight_sum;
    state.strength = strength;
    state.drift_fraction = drift_fraction;
    state.floor = never_negative ? 0 : -std::numeric_limits<double>::infinity();
    if (never_decreased && increase_count >= options.min_counter_increases)
      state.floor = last_value;
    state.missing_step_count =
        std::isnan(value) && step ? states[step - 1].missing_step_count + 1 : 0;

    const auto scale_by_error = [&](double difference) {
      return static_cast<float>(std::clamp(replace_non_finite(difference / error, 0), -1e15, 1e15));
    };
    state.size = scale_by_error(*magnitude);
    for (size_t index = 0; index < levels.size(); ++index) {
      state.levels[index] = scale_by_error(levels[index] - level);
    }
    for (size_t index = 0; index < drifts.size(); ++index) {
      state.drifts[index] = scale_by_error(*drifts[index]);
    }
    for (int season_index = 0; season_index < 2; ++season_index) {
      auto& phase_state = phase_means[season_index][step % seasons[season_index]];
      for (int index = 0; index < 2; ++index) {
        state.phase_means[season_index][index] =
            scale_by_error(phase_state[index].add_value(value) - level);
      }
    }
    const auto log_clipped = [](float ratio) { return std::log(std::min(ratio, 1e3f) + 0.05f); };
    state.summary_features[0] = 2 * replace_non_finite(std::abs(drift) / *mean_abs_drift, 0) - 1;
    state.summary_features[1] = 1 - log_clipped(state.size) / 2;
    state.summary_features[2] = log_clipped(scale_by_error(*seasonal_error));
    state.summary_features[3] = log_clipped(scale_by_error(*recent_error));
    state.summary_features[4] = 2 * std::max(1 - present_count / (2 * season_steps), 0.0);
  }
}

// Like `smooth_values`, but once an initial outlier is detected, the series starts after it.
inline void smooth_without_initial_outliers(const double* values, int64_t step_count,
                                            std::array<int64_t, 2> seasons, const Options& options,
                                            State* states) {
  const auto [start, detection_step] =
      find_initial_outliers(values, step_count, options.outlier_threshold);
  smooth_values(values + start, step_count - start, seasons, options, states + start);
  if (start == 0) return;
  smooth_values(values, detection_step, seasons, options, states);
  for (int64_t step = detection_step; step < step_count; ++step) {
    states[step].discarded_step_count = start;
  }
}

}  // namespace deepembed::smoothing
