// torch's own thread pool, so that the process has no second one. This header includes no torch,
// which lets the pybind11 module use it too.
#pragma once

#include "core/context.h"

namespace deepembed::ops {

ThreadPool& get_torch_thread_pool();

}  // namespace deepembed::ops
