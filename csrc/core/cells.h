// The arithmetic of one recurrent unit. Math::Value is a float or a vector of floats, and Math
// supplies sigmoid and tanh for it.
//
// All cells have the same structure, so one recurrence serves them all. The projections of the
// input and of the previous h are summed into kGateCount preactivations. The cell activates those,
// updates its state c, and computes h from it. A "weight gate" is a block of hidden_size rows in
// torch's weight_ih or weight_hh. The input feeds the first kWeightGateCount gates, and the
// previous h feeds the last kWeightGateCount.
#pragma once

#include "core/common.h"

namespace deepembed {

// deepembed_ext/reference.py uses the same numbering.
enum class CellType { kLstm, kReluLstm, kGru };

constexpr int kGateCount = 4;

DE_INLINE constexpr int count_weight_gates(CellType cell_type) {
  return cell_type == CellType::kGru ? 3 : 4;
}

// The block of rows in weight_ih that feeds `gate`. The blocks of weight_hh feed the last gates in
// their own order.
DE_INLINE constexpr int get_input_weight_gate(CellType cell_type, int gate) {
  return cell_type == CellType::kGru ? (gate + 2) % 3 : gate;
}

// The block of rows in weight_ih or weight_hh that feeds `gate`, or -1 if none does.
DE_INLINE constexpr int get_weight_gate(CellType cell_type, int gate, bool is_input_side) {
  if (is_input_side) {
    return gate < count_weight_gates(cell_type) ? get_input_weight_gate(cell_type, gate) : -1;
  }
  return gate - (kGateCount - count_weight_gates(cell_type));
}

template <class Math, CellType cell_type>
struct LstmCell {
  using Value = typename Math::Value;
  using GateValues = Value[kGateCount];
  static constexpr CellType kType = cell_type;
  static constexpr int kWeightGateCount = count_weight_gates(cell_type);
  enum { kInput, kForget, kCandidate, kOutput };

  static DE_INLINE Value apply_activation(Value preactivation) {
    if constexpr (cell_type == CellType::kReluLstm) return relu(preactivation);
    return Math::tanh(preactivation);
  }

  static DE_INLINE Value activation_backward(Value grad, Value activation) {
    if constexpr (cell_type == CellType::kReluLstm) return relu_backward(grad, activation);
    return grad * (1.0f - activation * activation);
  }

  static DE_INLINE void activate_gates(GateValues& gates) {
    gates[kInput] = Math::sigmoid(gates[kInput]);
    gates[kForget] = Math::sigmoid(gates[kForget]);
    gates[kCandidate] = apply_activation(gates[kCandidate]);
    gates[kOutput] = Math::sigmoid(gates[kOutput]);
  }

  static DE_INLINE Value compute_c(const GateValues& gates, Value previous_c) {
    return gates[kForget] * previous_c + gates[kInput] * gates[kCandidate];
  }

  static DE_INLINE Value compute_h(const GateValues& gates, Value c) {
    return gates[kOutput] * apply_activation(c);
  }

  // `gates` are activated. Writes the gradients of their preactivations to `grad_gates`, and
  // replaces `grad_c` by the gradient of `previous_c`.
  static DE_INLINE void compute_gradients(const GateValues& gates, Value previous_c, Value c,
                                          Value grad_h, Value& grad_c, GateValues& grad_gates) {
    const Value i = gates[kInput], f = gates[kForget], g = gates[kCandidate], o = gates[kOutput];
    const Value activated_c = apply_activation(c);
    const Value total_grad = grad_c + activation_backward(grad_h * o, activated_c);
    grad_gates[kInput] = total_grad * (g * (i - i * i));
    grad_gates[kForget] = total_grad * (previous_c * (f - f * f));
    grad_gates[kCandidate] = activation_backward(total_grad * i, g);
    grad_gates[kOutput] = grad_h * activated_c * (o - o * o);
    grad_c = total_grad * f;
  }
};

// The state c is h itself, so callers pass h0 for both. The reset gate scales only the hidden half
// of the candidate's preactivation, so each half is stored as a separate gate.
template <class Math>
struct GruCell {
  using Value = typename Math::Value;
  using GateValues = Value[kGateCount];
  static constexpr CellType kType = CellType::kGru;
  static constexpr int kWeightGateCount = count_weight_gates(kType);
  enum { kCandidate, kReset, kUpdate, kHiddenHalf };

  static DE_INLINE void activate_gates(GateValues& gates) {
    gates[kReset] = Math::sigmoid(gates[kReset]);
    gates[kUpdate] = Math::sigmoid(gates[kUpdate]);
    gates[kCandidate] = Math::tanh(gates[kCandidate] + gates[kReset] * gates[kHiddenHalf]);
  }

  static DE_INLINE Value compute_c(const GateValues& gates, Value previous_c) {
    return gates[kCandidate] + gates[kUpdate] * (previous_c - gates[kCandidate]);
  }

  static DE_INLINE Value compute_h(const GateValues&, Value c) { return c; }

  static DE_INLINE void compute_gradients(const GateValues& gates, Value previous_c, Value,
                                          Value grad_h, Value& grad_c, GateValues& grad_gates) {
    const Value n = gates[kCandidate], r = gates[kReset], z = gates[kUpdate];
    const Value total_grad = grad_c + grad_h;
    grad_gates[kCandidate] = total_grad * ((1.0f - z) * (1.0f - n * n));
    grad_gates[kReset] = grad_gates[kCandidate] * (gates[kHiddenHalf] * (r - r * r));
    grad_gates[kUpdate] = total_grad * ((previous_c - n) * (z - z * z));
    grad_gates[kHiddenHalf] = grad_gates[kCandidate] * r;
    grad_c = total_grad * z;
  }
};

// Calls function(Cell{}) with the cell type that `cell_type` names.
template <class Math, class Function>
void dispatch_cell(CellType cell_type, Function&& function) {
  switch (cell_type) {
    case CellType::kLstm:
      return function(LstmCell<Math, CellType::kLstm>{});
    case CellType::kReluLstm:
      return function(LstmCell<Math, CellType::kReluLstm>{});
    case CellType::kGru:
      return function(GruCell<Math>{});
  }
}

}  // namespace deepembed
