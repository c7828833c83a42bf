// Importing this module also registers the CPU ops, which are linked into it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/predictor.h"
#include "bindings/smoothing.h"
#include "cpu/dispatch.h"

PYBIND11_MODULE(_C, module) {
  module.attr("compiler") = DEEPEMBED_COMPILER;
  module.attr("built_with_torch") = DEEPEMBED_TORCH_VERSION;
  module.def("supported_isas", &deepembed::get_supported_isas);
  module.def("active_isa", &deepembed::get_active_isa);
  module.def("select_isa", &deepembed::select_isa);
  module.def("run_multiply_adds", &deepembed::run_multiply_adds,
             pybind11::call_guard<pybind11::gil_scoped_release>());
  deepembed::bind_predictor(module);
  deepembed::bind_smoothing(module);
}
