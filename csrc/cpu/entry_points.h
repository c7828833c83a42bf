#pragma once

#include "core/kernels.h"

namespace deepembed::DEEPEMBED_ISA {

void embedding_forward(const EmbeddingForward& args, Context& context);
void embedding_backward(const EmbeddingBackward& args, Context& context);
void embedding_bag_forward(const EmbeddingBagForward& args, Context& context);
void embedding_bag_backward(const EmbeddingBagBackward& args, Context& context);
void sparse_adam_step(const SparseAdamStep& args, Context& context);
void recurrent_forward(const RecurrentForward& args, Context& context);
void recurrent_backward(const RecurrentBackward& args, Context& context);
void head_forward(const HeadForward& args, Context& context);
void head_backward(const HeadBackward& args, Context& context);
void fold_forward(const FoldForward& args, Context& context);
void fold_backward(const FoldBackward& args, Context& context);
void adam_step(const AdamStep& args, Context& context);
std::unique_ptr<Predictor> freeze(FrozenNetwork network);

}  // namespace deepembed::DEEPEMBED_ISA
