// The files in this directory are compiled once per library. The build names the library's op
// namespace, and defines DEEPEMBED_CUDA_OPS for the one that serves CUDA tensors.
#pragma once

#include <torch/csrc/stable/library.h>

#include <new>
#include <stdexcept>
#include <string>

namespace deepembed::ops {

// The stable ABI has no typed exceptions, so the Python type travels as a prefix of the message,
// and ops/errors.py restores it.
template <auto boxed_op>
void call_with_error_prefix(StableIValue* stack, uint64_t argument_count, uint64_t result_count) {
  try {
    boxed_op(stack, argument_count, result_count);
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(std::string("ValueError: ") + error.what());
  } catch (const std::bad_alloc&) {
    throw std::runtime_error("out of memory in a host allocation");
  }
}

}  // namespace deepembed::ops

#define DE_BOX(name) &deepembed::ops::call_with_error_prefix<TORCH_BOX(&name)>

// The extra level expands the namespace macro before torch pastes it into names.
#define DE_FRAGMENT(space, library) STABLE_TORCH_LIBRARY_FRAGMENT(space, library)
#define DE_IMPL(space, key, library) STABLE_TORCH_LIBRARY_IMPL(space, key, library)

#ifdef DEEPEMBED_CUDA_OPS
// The CPU library is always loaded first, and has defined the schema.
#define DE_REGISTER_OP(name, signature) \
  DE_IMPL(DEEPEMBED_OPS, CUDA, library) { library.impl(#name, DE_BOX(name)); }
#else
#define DE_REGISTER_OP(name, signature)                                 \
  DE_FRAGMENT(DEEPEMBED_OPS, library) { library.def(#name signature); } \
  DE_IMPL(DEEPEMBED_OPS, CPU, library) { library.impl(#name, DE_BOX(name)); }
#endif
