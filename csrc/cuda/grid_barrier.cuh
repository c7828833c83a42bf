// Apart from primitives.cuh, because cooperative_groups.h doubles a small file's compile time.
#pragma once

#include "cuda/primitives.cuh"

#ifdef __CUDACC__
#include <cooperative_groups.h>

namespace deepembed::cuda {

// Needs Grid::is_cooperative.
DE_DEVICE void sync_grid() { cooperative_groups::this_grid().sync(); }

}  // namespace deepembed::cuda
#endif
