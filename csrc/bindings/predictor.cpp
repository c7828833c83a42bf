// Checks and converts NumPy arrays for the frozen predictor.
#include "bindings/predictor.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "core/kernels.h"
#include "ops/torch_threads.h"

namespace py = pybind11;

namespace deepembed {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

std::vector<float> convert_vector(const py::handle& source) {
  const auto array = source.cast<Array<float>>();
  return {array.data(), array.data() + array.size()};
}

Matrix convert_matrix(const py::handle& source) {
  const auto array = source.cast<Array<float>>();
  return {array.shape(0), array.shape(1), convert_vector(array)};
}

FrozenLinear convert_linear(const py::handle& linear) {
  return {convert_matrix(linear.attr("weight")), convert_vector(linear.attr("bias"))};
}

FrozenRecurrent convert_recurrent(const py::handle& layer) {
  return {static_cast<CellType>(layer.attr("cell").cast<int>()),
          convert_linear(layer.attr("input_side")), convert_linear(layer.attr("hidden_side"))};
}

template <class Item>
std::vector<Item> convert_list(const py::handle& items, Item (*convert)(const py::handle&)) {
  std::vector<Item> converted;
  for (const py::handle item : items) converted.push_back(convert(item));
  return converted;
}

FrozenConvolution convert_convolution(const py::handle& layer) {
  return {layer.attr("dilation").cast<int64_t>(), convert_list(layer.attr("taps"), convert_linear),
          convert_vector(layer.attr("scale")), convert_vector(layer.attr("shift"))};
}

Activation convert_activation(const py::handle& layer) {
  return {static_cast<ActivationType>(layer.attr("activation_type").cast<int>()),
          layer.attr("negative_slope").cast<float>()};
}

// `dtype_kinds` are the NumPy dtype kinds that convert with no change of meaning.
template <class T>
std::optional<Array<T>> convert_input(const py::object& source, const char* name,
                                      std::string_view dtype_kinds) {
  if (source.is_none()) return std::nullopt;
  if (Array<T>::check_(source)) return py::reinterpret_borrow<Array<T>>(source);
  const py::array array(source);
  if (array.size() > 0 && dtype_kinds.find(array.dtype().kind()) == dtype_kinds.npos) {
    throw py::type_error(std::string(name) + " must hold " +
                         (std::is_integral_v<T> ? "integers" : "numbers") + ", but has dtype " +
                         std::string(py::str(array.dtype())));
  }
  return Array<T>(array);
}

class BoundPredictor {
 public:
  // `source` has the fields of FrozenNetwork, and is built by deepembed_ext/serving.py.
  explicit BoundPredictor(const py::handle& source) {
    FrozenNetwork network = {
        .tables = convert_list(source.attr("tables"), convert_matrix),
        .numeric_width = source.attr("numeric_width").cast<int64_t>(),
        .recurrent = convert_list(source.attr("recurrent"), convert_recurrent),
        .convolutions = convert_list(source.attr("convolutions"), convert_convolution),
        .dense = convert_list(source.attr("dense"), convert_linear),
        .activations = convert_list(source.attr("activations"), convert_activation),
    };
    if (!source.attr("projection").is_none()) {
      network.projection = convert_linear(source.attr("projection"));
    }
    table_count_ = network.tables.size();
    numeric_width_ = network.numeric_width;
    output_width_ = network.dense.at(network.dense.size() - 1).weight.row_count;
    takes_lengths_ = !network.recurrent.empty();
    takes_series_ = takes_lengths_ || !network.convolutions.empty();
    predictor_ = get_active_kernels().freeze(std::move(network));
  }

  Array<float> predict(const py::object& cats_source, const py::object& nums_source,
                       const py::object& lengths_source) const {
    const auto cats = convert_input<int64_t>(cats_source, "cats", "iub");
    const auto nums = convert_input<float>(nums_source, "nums", "iubf");
    const auto lengths = convert_input<int64_t>(lengths_source, "lengths", "iu");
    PredictorRequest request = {.row_count = -1, .step_count = 1};
    request.cats = get_checked_data(cats, "cats", table_count_, request);
    request.nums = get_checked_data(nums, "nums", numeric_width_, request);
    if (request.step_count == 0) throw py::value_error("the sequence must have at least one step");
    if (lengths) {
      if (!takes_lengths_) throw py::value_error("only a recurrent network takes lengths");
      if (lengths->ndim() != 1 || lengths->shape(0) != request.row_count) {
        throw py::value_error("lengths must hold one value for each row");
      }
      request.lengths = lengths->data();
      for (int64_t row = 0; row < request.row_count; ++row) {
        const int64_t length = request.lengths[row];
        if (length < 0 || length > request.step_count) {
          throw make_length_error(row, length, request.step_count);
        }
      }
    }
    Array<float> output({request.row_count, output_width_});
    request.output = output.mutable_data();
    {
      const py::gil_scoped_release release;
      predictor_->predict(request, ops::get_torch_thread_pool());
    }
    return output;
  }

 private:
  // Checks the shape of `array`. The first non-null array sets the row and step counts of
  // `request`.
  template <class T>
  const T* get_checked_data(const std::optional<Array<T>>& array, const char* name,
                            int64_t column_count, PredictorRequest& request) const {
    if (!array && column_count == 0) return nullptr;
    const int rank = takes_series_ ? 3 : 2;
    if (!array || array->ndim() != rank || array->shape(rank - 1) != column_count) {
      throw py::value_error(
          std::string(name) + " must have shape (batch, " + (takes_series_ ? "steps, " : "") +
          std::to_string(column_count) + "), but " +
          (array ? "has " + std::string(py::str(array->attr("shape"))) : "is None"));
    }
    const int64_t row_count = array->shape(0), step_count = takes_series_ ? array->shape(1) : 1;
    if (request.row_count >= 0 &&
        (row_count != request.row_count || step_count != request.step_count)) {
      throw py::value_error("cats and nums must have the same shape but for their last axis");
    }
    request.row_count = row_count;
    request.step_count = step_count;
    return array->data();
  }

  std::unique_ptr<Predictor> predictor_;
  int64_t table_count_, numeric_width_, output_width_;
  bool takes_series_, takes_lengths_;
};

}  // namespace

void bind_predictor(py::module_& module) {
  py::class_<BoundPredictor>(module, "Predictor", "What `freeze` returns.")
      .def(py::init<const py::handle&>())
      .def("__call__", &BoundPredictor::predict, py::arg("cats"), py::arg("nums") = py::none(),
           py::arg("lengths") = py::none());
}

}  // namespace deepembed
