#include "core/kernels.h"

namespace deepembed {
namespace sixteen_lanes {
extern const Kernels kKernels;
}
const Kernels& get_active_kernels() { return sixteen_lanes::kKernels; }
}  // namespace deepembed
