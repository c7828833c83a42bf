// The forward recurrence, with weight packing as a separate step, so a predictor packs only once.
#pragma once

#include "cpu/recurrent_plan.h"

namespace deepembed::DEEPEMBED_ISA {

// The data is in the context's scratch memory.
struct RecurrentWeights {
  RecurrentWeights(const RecurrentForward& args, Context& context);
  MatrixB input_side, hidden_side;
  float* bias;  // bias_ih + bias_hh, by gate
};

void run_recurrent_layer(const RecurrentForward& args, const RecurrentWeights& weights,
                         Context& context);

}  // namespace deepembed::DEEPEMBED_ISA
