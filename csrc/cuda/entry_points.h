#pragma once

#include "core/kernels.h"

namespace deepembed::cuda {

void raise_data_errors();
void embedding_forward(const EmbeddingForward& args, Context& context);
void embedding_backward(const EmbeddingBackward& args, Context& context);
void embedding_bag_forward(const EmbeddingBagForward& args, Context& context);
void embedding_bag_backward(const EmbeddingBagBackward& args, Context& context);
void sparse_adam_step(const SparseAdamStep& args, Context& context);
void recurrent_forward(const RecurrentForward& args, Context& context);
void recurrent_backward(const RecurrentBackward& args, Context& context);
void tensor_core_forward(const TensorCoreForward& args, TileConfig tile, Context& context);
void tensor_core_backward(const TensorCoreBackward& args, TileConfig tile, Context& context);
void head_forward(const HeadForward& args, Context& context);
void head_backward(const HeadBackward& args, Context& context);
void fold_forward(const FoldForward& args, Context& context);
void fold_backward(const FoldBackward& args, Context& context);
void gather_batch(const GatherBatch& args, Context& context);
void loss_forward_backward(const LossForwardBackward& args, Context& context);
void capturable_adam_step(const CapturableAdamStep& args, Context& context);

}  // namespace deepembed::cuda
