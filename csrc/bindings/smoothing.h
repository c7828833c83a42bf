#pragma once

#include <pybind11/pybind11.h>

namespace deepembed {

void bind_smoothing(pybind11::module_& module);

}  // namespace deepembed
