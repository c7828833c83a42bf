#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>

#include "core/kernels.h"

namespace deepembed {

namespace baseline {
extern const Kernels kKernels;
double run_multiply_adds(int64_t iteration_count);
}  // namespace baseline
namespace avx2 {
extern const Kernels kKernels;
double run_multiply_adds(int64_t iteration_count);
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
double run_multiply_adds(int64_t iteration_count);
}  // namespace avx512

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
  double (*run_multiply_adds)(int64_t);
};

// The features tested here are those that CMakeLists.txt turns on.
std::vector<Isa> detect_isas() {
  std::vector<Isa> isas = {{"baseline", &baseline::kKernels, baseline::run_multiply_adds}};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back({"avx2", &avx2::kKernels, avx2::run_multiply_adds});
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      isas.push_back({"avx512", &avx512::kKernels, avx512::run_multiply_adds});
    }
  }
#endif
  return isas;
}

const std::vector<Isa> kSupportedIsas = detect_isas();
std::atomic<const Isa*> selected_isa = &kSupportedIsas.back();

}  // namespace

const Kernels& get_active_kernels() { return *selected_isa.load()->kernels; }

std::string get_active_isa() { return selected_isa.load()->name; }

double run_multiply_adds(int64_t iteration_count) {
  return selected_isa.load()->run_multiply_adds(iteration_count);
}

std::vector<std::string> get_supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : kSupportedIsas) names.push_back(isa.name);
  return names;
}

void select_isa(const std::string& name) {
  std::string supported_names;
  for (const Isa& isa : kSupportedIsas) {
    if (name == isa.name) {
      selected_isa = &isa;
      return;
    }
    supported_names += (supported_names.empty() ? "" : ", ") + std::string(isa.name);
  }
  throw std::invalid_argument("instruction set '" + name +
                              "' is not one that this processor runs: " + supported_names);
}

}  // namespace deepembed
