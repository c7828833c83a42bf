cmake_minimum_required(VERSION 3.24)
project(deepembed_ext LANGUAGES CXX)

option(DEEPEMBED_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(DEEPEMBED_TESTING "Add the target test_libraries, which only the tests load" OFF)
set(DEEPEMBED_OUTPUT_DIR "${PROJECT_SOURCE_DIR}/deepembed_ext" CACHE PATH "Where the binaries go")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${DEEPEMBED_OUTPUT_DIR}")
# torch is imported first, so its libraries are already loaded and need no search path.
set(CMAKE_SKIP_RPATH ON)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)

# Queried on every configure, because an isolated build's packages move each time.
function(query_python variable expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.metadata import distribution; print(${expression})"
    OUTPUT_VARIABLE result OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${result}" PARENT_SCOPE)
endfunction()
query_python(TORCH_DIR "distribution('torch').locate_file('torch')")
query_python(TORCH_VERSION "distribution('torch').version")
query_python(PYBIND11_DIR "distribution('pybind11').locate_file('pybind11')")
if(TORCH_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "The build needs torch 2.10 or later, but found ${TORCH_VERSION}")
endif()

include_directories(csrc)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi>")
if(DEEPEMBED_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  add_link_options(${sanitizers})
endif()

# The SIMD kernels for one instruction set, as the object library kernels_<name>.
function(add_cpu_kernels name lanes)
  set(sources adam dropout embedding entry_points fold gemm head_backward head_forward peak predictor
              recurrent_backward recurrent_forward)
  list(APPEND sources adam_sparse embedding_bag embedding_segments)
  list(TRANSFORM sources REPLACE ".+" "${PROJECT_SOURCE_DIR}/csrc/cpu/\\0.cpp")
  add_library(kernels_${name} OBJECT ${sources})
  target_compile_definitions(kernels_${name} PRIVATE DEEPEMBED_ISA=${name} DEEPEMBED_LANES=${lanes})
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

# Adds csrc/ops to a library, registered as torch.ops.<op_namespace> through the stable ABI.
function(add_ops library op_namespace)
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/ops/*.cpp")
  add_library(${library}_ops OBJECT ${sources})
  # Parsing torch's headers takes most of each file's compile time.
  set_target_properties(${library}_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(${library}_ops PRIVATE
    TORCH_TARGET_VERSION=0x020a000000000000 DEEPEMBED_OPS=${op_namespace} ${ARGN})
  target_include_directories(${library}_ops SYSTEM PRIVATE "${TORCH_DIR}/include")
  target_link_directories(${library} PRIVATE "${TORCH_DIR}/lib")
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # Exported copies of standard templates could serve other libraries code they cannot run.
    target_link_options(${library} PRIVATE
      "LINKER:--version-script=${PROJECT_SOURCE_DIR}/csrc/exports.map")
    # Ahead of torch, which happens to export parts of it that another release may not.
    target_link_libraries(${library} PRIVATE stdc++)
  endif()
  target_link_libraries(${library} PRIVATE ${library}_ops torch_cpu ${CMAKE_DL_LIBS})
endfunction()

Python_add_library(_C MODULE WITH_SOABI csrc/bindings/module.cpp csrc/bindings/predictor.cpp
                   csrc/bindings/smoothing.cpp csrc/cpu/dispatch.cpp)
target_include_directories(_C SYSTEM PRIVATE "${PYBIND11_DIR}/include")
target_compile_definitions(_C PRIVATE
  DEEPEMBED_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  DEEPEMBED_TORCH_VERSION="${TORCH_VERSION}")
add_ops(_C deepembed_ext)

# Oldest instruction set first: of a standard template's copies, the linker keeps the first.
add_cpu_kernels(baseline 4)
target_link_libraries(_C PRIVATE kernels_baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 8 -mavx2 -mfma)
  add_cpu_kernels(avx512 16 -mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl
                  -mprefer-vector-width=512)
  target_link_libraries(_C PRIVATE kernels_avx2 kernels_avx512)
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu csrc/cuda/*.cpp)

# A separate library, so that a CUDA failure cannot break the CPU ops.
query_python(TORCH_HAS_CUDA "distribution('torch').locate_file('torch/lib/libtorch_cuda.so').exists()")
set(requested_cuda "$ENV{DEEPEMBED_CUDA}")
if(NOT requested_cuda MATCHES "^[01]?$")
  message(FATAL_ERROR "DEEPEMBED_CUDA must be 0 or 1, but is '${requested_cuda}'")
endif()
if(requested_cuda OR (requested_cuda STREQUAL "" AND TORCH_HAS_CUDA))
  find_program(NVCC NAMES $ENV{CUDACXX} nvcc HINTS "$ENV{CUDA_HOME}/bin" PATHS /usr/local/cuda/bin NO_CACHE)
  if(requested_cuda AND NOT NVCC)
    message(FATAL_ERROR "DEEPEMBED_CUDA=1 needs nvcc: put it on PATH, or set CUDA_HOME")
  endif()
endif()
if(NVCC)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # the first to support CUDA C++20
    message(FATAL_ERROR "The CUDA kernels need CMake 3.25.2 or later; DEEPEMBED_CUDA=0 skips them")
  endif()
  set(CMAKE_CUDA_COMPILER "${NVCC}")
  set(CMAKE_CUDA_ARCHITECTURES 75)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    message(FATAL_ERROR "The CUDA kernels need toolkit 12 or later; DEEPEMBED_CUDA=0 skips them")
  endif()
  set(architectures "$ENV{CUDAARCHS}")
  if(NOT architectures)
    # Code for 8.0 also runs on 8.6 and 8.9. Later GPUs compile the PTX for 9.0.
    set(architectures 75-real 80-real 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND architectures 100-real 120-real)
    endif()
  endif()
  list(JOIN architectures " " architecture_names)
  add_library(deepembed_cuda MODULE ${cuda_sources})
  set_target_properties(deepembed_cuda PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
    CUDA_RUNTIME_LIBRARY Static)
  target_compile_definitions(deepembed_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:DEEPEMBED_CUDA_BUILD=\"CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architecture_names}\">")
  if("$ENV{DEEPEMBED_FORBID_SPILLS}")
    # A spill or a local array in any kernel fails the build. The exception is the tensor-core
    # backward pass, where a few spills cost less than moving weights out of the registers.
    set(checked_sources ${cuda_sources})
    list(FILTER checked_sources INCLUDE REGEX "[.]cu$")
    list(FILTER checked_sources EXCLUDE REGEX "tensor_core_backward")
    set_source_files_properties(${checked_sources} PROPERTIES COMPILE_OPTIONS
      "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error")
  endif()
  add_ops(deepembed_cuda deepembed_ext DEEPEMBED_CUDA_OPS)
else()
  # A library from a previous build would still be loaded, and might not match the op schemas.
  file(REMOVE "${DEEPEMBED_OUTPUT_DIR}/libdeepembed_cuda.so")
endif()

if(DEEPEMBED_TESTING)
  add_subdirectory(python_tests EXCLUDE_FROM_ALL)
endif()
