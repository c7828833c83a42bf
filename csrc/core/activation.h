// The head's activation functions and their derivatives, for a float or a vector of floats.
#pragma once

#include "core/common.h"

namespace deepembed {

// Numbered as in deepembed_ext/reference.py.
enum class ActivationType { kIdentity, kRelu, kLeakyRelu, kGelu, kTanhGelu, kSilu, kCount };

struct Activation {
  ActivationType type;
  float negative_slope;  // of kLeakyRelu

  DE_INLINE bool is_identity() const { return type == ActivationType::kIdentity; }
};

template <class Value>
struct ActivationResult {
  Value value, derivative;
};

// x * sigmoid(p(x)), where p is an odd polynomial with these coefficients, highest degree first.
template <class Math, class Value, class... Coefficients>
DE_INLINE ActivationResult<Value> evaluate_gated(Value x, float leading, Coefficients... others) {
  const Value clamped = Math::clamp(x, 100);  // so that p cannot overflow
  [[maybe_unused]] const Value square = clamped * clamped;
  [[maybe_unused]] float degree = 2 * sizeof...(others) + 1;
  Value quotient = leading - Value{}, slope = leading * degree - Value{};  // p(x) / x and p'(x)
  ((degree -= 2, quotient = quotient * square + others, slope = slope * square + others * degree),
   ...);
  // Of sigmoid(p) and 1 - sigmoid(p), only the smaller can be computed without cancellation.
  const Value logit = (x < 0.0f ? clamped : -clamped) * quotient;
  // `sigmoid` may saturate above zero, which a large x would magnify.
  const Value smaller = logit < -87.0f ? Value{} : Math::sigmoid(logit);
  const Value larger = 1.0f - smaller, gate = x < 0.0f ? smaller : larger;
  return {x * gate, gate + clamped * slope * (smaller * larger)};
}

// `Math` provides `clamp(x, limit)` and `sigmoid(x)`. NaN propagates as it does in torch.
template <class Math, class Value>
DE_INLINE ActivationResult<Value> evaluate_activation(Activation activation, Value x) {
  const Value one = 1.0f - Value{};
  switch (activation.type) {
    case ActivationType::kRelu:
      return {relu(x), relu_backward(one, x)};
    case ActivationType::kLeakyRelu: {
      const Value slope = x > 0.0f ? one : activation.negative_slope - Value{};
      return {x * slope, slope};
    }
    case ActivationType::kGelu:
      // A minimax fit of the logit of the normal distribution function. The absolute error is
      // 1.2e-7 in the value and 2.5e-7 in the derivative.
      return evaluate_gated<Math>(x, 3.90836519e-9f, -2.78925938e-7f, 8.11898281e-6f,
                                  -1.11728652e-4f, -6.21747531e-5f, 7.26628304e-2f, 1.59577119f);
    case ActivationType::kTanhGelu:  // (1 + tanh(u)) / 2 = sigmoid(2 * u)
      return evaluate_gated<Math>(x, 7.13548163e-2f, 1.59576912f);
    case ActivationType::kSilu:
      return evaluate_gated<Math>(x, 1.0f);
    default:
      return {x, one};
  }
}

// As in torch, only a ReLU blocks a NaN gradient where its derivative is zero.
template <class Value>
DE_INLINE Value apply_derivative(Activation activation, Value grad, Value derivative) {
  if (activation.type != ActivationType::kRelu) return grad * derivative;
  return derivative == 0.0f ? Value{} : grad * derivative;
}

}  // namespace deepembed
