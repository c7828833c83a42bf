// Selects the instruction set at run time. Unlike the kernels, dispatch.cpp is compiled only once.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace deepembed {

// The instruction sets that this processor supports, slowest first. The last is the default.
std::vector<std::string> get_supported_isas();
std::string get_active_isa();
void select_isa(const std::string& name);

// Saturates the arithmetic units with the active instruction set, so that a benchmark can measure
// peak throughput. Returns the number of floating-point operations.
double run_multiply_adds(int64_t iteration_count);

}  // namespace deepembed
