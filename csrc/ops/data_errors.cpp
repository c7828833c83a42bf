#include "ops/op_context.h"
#include "ops/registration.h"

namespace deepembed::ops {
namespace {

// Every OpContext raises pending errors. This op is for callers that run no further op, or replay a
// graph.
void raise_data_errors(const Tensor& on_device) { const OpContext context(on_device); }

}  // namespace

DE_REGISTER_OP(raise_data_errors, "(Tensor on_device) -> ()")

}  // namespace deepembed::ops
