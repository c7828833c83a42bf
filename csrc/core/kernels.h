// The entry points of one backend: an instruction set, or CUDA.
#pragma once

#include <memory>

#include "core/adam.h"
#include "core/context.h"
#include "core/embedding.h"
#include "core/embedding_bag.h"
#include "core/fold.h"
#include "core/gather.h"
#include "core/head.h"
#include "core/loss.h"
#include "core/predictor.h"
#include "core/recurrent.h"

namespace deepembed {

template <class Arguments>
using Kernel = void (*)(const Arguments&, Context&);

struct Kernels {
  bool stores_half_precision;
  bool has_convolution;
  void (*raise_data_errors)();  // null where kernels throw synchronously
  Kernel<EmbeddingForward> embedding_forward;
  Kernel<EmbeddingBackward> embedding_backward;
  Kernel<EmbeddingBagForward> embedding_bag_forward;
  Kernel<EmbeddingBagBackward> embedding_bag_backward;
  Kernel<SparseAdamStep> sparse_adam_step;
  Kernel<RecurrentForward> recurrent_forward;
  Kernel<RecurrentBackward> recurrent_backward;
  // These two are null on the CPU.
  void (*tensor_core_forward)(const TensorCoreForward&, TileConfig, Context&);
  void (*tensor_core_backward)(const TensorCoreBackward&, TileConfig, Context&);
  Kernel<HeadForward> head_forward;
  Kernel<HeadBackward> head_backward;
  Kernel<FoldForward> fold_forward;
  Kernel<FoldBackward> fold_backward;

  // Null on the CPU.
  Kernel<GatherBatch> gather_batch;
  Kernel<LossForwardBackward> loss_forward_backward;
  Kernel<CapturableAdamStep> capturable_adam_step;

  // Null on a GPU.
  Kernel<AdamStep> adam_step;
  std::unique_ptr<Predictor> (*freeze)(FrozenNetwork);
};

// Each library links exactly one definition of this.
const Kernels& get_active_kernels();

}  // namespace deepembed
