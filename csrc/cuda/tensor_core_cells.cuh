// The cells of core/cells.h for the tensor-core kernels. The forward pass saves a 16-byte record of
// backward coefficients for each cell, so the backward pass computes no activation. Coefficients
// within [-1, 1] are float16. Unbounded ones are float32, and so is the gate that carries the
// state, because its rounding error would compound over steps.
#pragma once

#include "core/cells.h"
#include "cuda/runtime.cuh"

namespace deepembed::cuda {

DE_DEVICE uint32_t pack_halves(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

DE_DEVICE float2 unpack_halves(uint32_t bits) {
  return __half22float2(reinterpret_cast<const __half2&>(bits));
}

// sigmoid(x) = tanh(x / 2) / 2 + 1 / 2. The caller folds the inner factor into weights and biases.
struct HalvedSigmoidMath {
  using Value = float;
  static DE_DEVICE float sigmoid(float half_x) { return fmaf(tanh(half_x), 0.5f, 0.5f); }
  static DE_DEVICE float tanh(float x) { return approximate_tanh(x); }
};

// A GRU's candidate is weighted by 1 - sigmoid, which tanh.approx gives too coarsely near zero.
struct ExponentialSigmoidMath : HalvedSigmoidMath {
  static DE_DEVICE float sigmoid(float x) {
    constexpr float kLog2E = 1.44269504f;
    return approximate_reciprocal(1 + approximate_exp2(-kLog2E * x));
  }
};

struct TensorCoreLstmCell : LstmCell<HalvedSigmoidMath, CellType::kLstm> {
  static DE_DEVICE uint4 make_record(const GateValues& gates, float previous_c, float c) {
    const float i = gates[kInput], f = gates[kForget], g = gates[kCandidate], o = gates[kOutput];
    const float tanh_c = apply_activation(c);
    return {pack_halves(g * (i - i * i), i * (1 - g * g)),
            pack_halves(tanh_c * (o - o * o), o * (1 - tanh_c * tanh_c)),
            __float_as_uint(previous_c * (f - f * f)), __float_as_uint(f)};
  }

  static DE_DEVICE void apply_record(uint4 record, float grad_h, float& grad_c, GateValues& grads) {
    const float2 input_candidate = unpack_halves(record.x), output_state = unpack_halves(record.y);
    grad_c = fmaf(grad_h, output_state.y, grad_c);
    grads[kInput] = grad_c * input_candidate.x;
    grads[kForget] = grad_c * __uint_as_float(record.z);
    grads[kCandidate] = grad_c * input_candidate.y;
    grads[kOutput] = grad_h * output_state.x;
    grad_c *= __uint_as_float(record.w);
  }
};

struct TensorCoreGruCell : GruCell<ExponentialSigmoidMath> {
  // The candidate's coefficients are saved without their common factor, 1 - z, which may be tiny.
  static DE_DEVICE uint4 make_record(const GateValues& gates, float previous_c, float) {
    const float n = gates[kCandidate], r = gates[kReset], z = gates[kUpdate];
    const float slope = 1 - n * n;
    return {pack_halves(slope, slope * r),
            __float_as_uint(slope * gates[kHiddenHalf] * (r - r * r)),
            __float_as_uint((previous_c - n) * z), __float_as_uint(z)};
  }

  static DE_DEVICE void apply_record(uint4 record, float grad_h, float& grad_c, GateValues& grads) {
    const float2 slopes = unpack_halves(record.x);
    const float z = __uint_as_float(record.w), total_grad = grad_c + grad_h;
    const float gated = total_grad * (1 - z);
    grads[kCandidate] = gated * slopes.x;
    grads[kReset] = gated * __uint_as_float(record.y);
    grads[kUpdate] = gated * __uint_as_float(record.z);
    grads[kHiddenHalf] = gated * slopes.y;
    grad_c = total_grad * z;
  }
};

// The factor by which a cell expects a gate's preactivation to be scaled.
DE_DEVICE float get_gate_scale(CellType cell, int gate) {
  return cell == CellType::kGru || gate == TensorCoreLstmCell::kCandidate ? 1.0f : 0.5f;
}

}  // namespace deepembed::cuda
