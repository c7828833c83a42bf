#include "bindings/smoothing.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "core/smoothing.h"

namespace deepembed {
namespace {

namespace py = pybind11;
using smoothing::State;
template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

// `values` is the concatenation of all series. Series i is values[bounds[i]:bounds[i + 1]].
py::array_t<State> smooth_series(const Array<double>& values, const Array<int64_t>& bounds,
                                 std::array<int64_t, 2> seasons, double outlier_threshold,
                                 bool replaces_only_extremes, double max_drift_fraction,
                                 bool bridges_gaps, double min_counter_increases) {
  const int64_t *first = bounds.data(), *last = first + bounds.size() - 1;
  if (bounds.size() == 0 || *first != 0 || *last != values.size() ||
      !std::is_sorted(first, last + 1)) {
    throw py::value_error("bounds must be sorted, start at 0 and end at len(values)");
  }
  if (std::min(seasons[0], seasons[1]) < 1) throw py::value_error("seasons must be positive");
  if (!(max_drift_fraction >= smoothing::kMinDriftFraction)) {
    throw py::value_error("max_drift_fraction must be at least 0.5");
  }
  const smoothing::Options options = {outlier_threshold, replaces_only_extremes, max_drift_fraction,
                                      bridges_gaps, min_counter_increases};
  py::array_t<State> states(values.size());
  State* output = states.mutable_data();
  const double* input = values.data();
  {
    py::gil_scoped_release release;
    for (const int64_t* bound = first; bound != last; ++bound) {
      smoothing::smooth_without_initial_outliers(input + *bound, bound[1] - *bound, seasons,
                                                 options, output + *bound);
    }
  }
  return states;
}

}  // namespace

void bind_smoothing(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(State, value, floor, level, error, size, patterns, phase_means, residual,
                       drift_fraction, discarded_step_count, missing_step_count, levels, drifts,
                       strength, gain, summary_features);
  module.def("smooth_series", &smooth_series);
}

}  // namespace deepembed
