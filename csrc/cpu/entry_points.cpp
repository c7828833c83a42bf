#include "cpu/entry_points.h"

namespace deepembed::DEEPEMBED_ISA {

extern const Kernels kKernels = {
    .has_convolution = true,
    .embedding_forward = embedding_forward,
    .embedding_backward = embedding_backward,
    .embedding_bag_forward = embedding_bag_forward,
    .embedding_bag_backward = embedding_bag_backward,
    .sparse_adam_step = sparse_adam_step,
    .recurrent_forward = recurrent_forward,
    .recurrent_backward = recurrent_backward,
    .head_forward = head_forward,
    .head_backward = head_backward,
    .fold_forward = fold_forward,
    .fold_backward = fold_backward,
    .adam_step = adam_step,
    .freeze = freeze,
};

}  // namespace deepembed::DEEPEMBED_ISA
