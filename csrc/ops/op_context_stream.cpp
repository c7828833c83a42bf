// torch's current CUDA stream, on which GPU kernels are launched.
#include <dlfcn.h>

#include "ops/op_context.h"

namespace deepembed::ops {

void* OpContext::get_stream() const {
#ifdef DEEPEMBED_CUDA_OPS
  // Looked up rather than linked, so that any build of torch serves to build a CUDA wheel.
  using Getter = AOTITorchError (*)(int32_t, void**);
  static void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  static const auto get_current_stream = reinterpret_cast<Getter>(
      library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr);
  require(get_current_stream != nullptr, "this build of torch has no CUDA streams");
  void* stream;
  TORCH_ERROR_CODE_CHECK(get_current_stream(device_index_, &stream));
  return stream;
#else
  return nullptr;
#endif
}

}  // namespace deepembed::ops
