// cuBLAS's functions are looked up rather than linked, so one wheel serves the cuBLAS of any torch,
// and the build needs no cuBLAS headers. The constants are those of cublas_api.h and
// library_types.h.
#pragma once

#include <dlfcn.h>

#include "cuda/runtime.cuh"

namespace deepembed::cuda {

constexpr int kNoTranspose = 0, kTranspose = 1;
constexpr int kComputeFloat32 = 68, kComputeTf32 = 77;
constexpr size_t kWorkspaceBytes = 32 << 20;  // NVIDIA's recommendation for Hopper

inline int get_data_type(Storage storage) {
  return storage == Storage::kFloat32 ? 0 : storage == Storage::kFloat16 ? 2 : 14;
}

// A function of libtorch_cuda or of its dependencies that returns 0 on success.
template <class... Parameters>
class LibraryFunction {
 public:
  explicit LibraryFunction(const char* name) : name_(name) {
#ifdef __CUDACC__
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    address_ = library ? dlsym(library, name) : nullptr;
#else
    address_ = emulator::find_library_function(name);
#endif
    if (!address_) throw std::runtime_error("this build of torch has no " + name_);
  }

  auto get_pointer() const { return reinterpret_cast<int (*)(Parameters...)>(address_); }

  void operator()(Parameters... arguments) const {
    if (const int status = get_pointer()(arguments...)) {
      throw std::runtime_error(name_ + " failed with status " + std::to_string(status));
    }
  }

 private:
  std::string name_;
  void* address_;
};

// Each call also resets the handle's stream, workspace and math mode to torch's.
inline void* get_torch_handle() {
  static const LibraryFunction<void**> get_handle("torch_get_current_cuda_blas_handle");
  void* handle;
  get_handle(&handle);
  return handle;
}

}  // namespace deepembed::cuda
