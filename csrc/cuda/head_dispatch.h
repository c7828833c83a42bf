// The head's two implementations, and the sizes at which each runs. The choice depends only on the
// shapes, the storage and the device, so a backward pass reads `saved` in its forward pass's
// layout.
#pragma once

#include "core/context.h"
#include "core/head.h"

namespace deepembed::cuda {

// The persistent kernels run if all three limits hold, and cuBLAS otherwise. The width is limited
// by the coefficients that fit in 64 KB of shared memory.
constexpr int64_t kMaxPersistentRows = 4096;
constexpr int64_t kMaxPersistentWidth = 1024;
constexpr int64_t kMaxPersistentCost = 1'150'000;

// The cost is an estimate of one SM's work in the forward pass, in float32 multiply-adds. The SMs
// divide the GEMMs, which are padded to whole tiles. But each SM merges all BatchNorm partials, of
// which there is one for each column of each tile.
constexpr int kPersistentTileSize = 32;
constexpr int64_t kCostPerPartial = 32;
constexpr int64_t kHalfPrecisionCostFactor = 2;  // for the GEMMs, which cuBLAS runs on tensor cores

// The first Linear's weight gradient is split by rows only above this, as that adds a grid barrier.
constexpr int64_t kMaxUnsplitRows = 256;

void run_persistent_head_forward(const HeadForward& args, Context& context);
void run_persistent_head_backward(const HeadBackward& args, Context& context);
void run_cublas_head_forward(const HeadForward& args, Context& context);
void run_cublas_head_backward(const HeadBackward& args, Context& context);

}  // namespace deepembed::cuda
