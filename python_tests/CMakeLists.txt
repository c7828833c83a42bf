# Libraries that only the tests load. Each registers the ops under a namespace of its own.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${DEEPEMBED_OUTPUT_DIR}/../python_tests")

# The AVX-512 kernels' source and 16-lane layout, lowered to instructions that any processor has.
# At -O3, lowering the GEMM kernel alone takes over a minute.
add_cpu_kernels(sixteen_lanes 16 -O1)
add_library(sixteen_lanes MODULE sixteen_lanes.cpp)
target_link_libraries(sixteen_lanes PRIVATE kernels_sixteen_lanes)
add_ops(sixteen_lanes deepembed_sixteen_lanes DEEPEMBED_POISON)

# The CUDA kernels and launchers as plain C++, with the emulator's headers in place of CUDA's.
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(emulated MODULE ${cuda_sources} ${emulator_sources})
target_include_directories(emulated PRIVATE emulator)
target_include_directories(emulated SYSTEM PRIVATE "${TORCH_DIR}/include")
target_compile_definitions(emulated PRIVATE DEEPEMBED_CUDA_BUILD="emulated")
target_compile_options(emulated PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing -fcf-protection=none)
add_ops(emulated deepembed_emulated DEEPEMBED_POISON)

add_custom_target(test_libraries DEPENDS sixteen_lanes emulated)
