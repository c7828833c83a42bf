// `tile_config` is empty for the float32 kernels, whose states and parameters are float32.
// Otherwise it holds the fields of a TileConfig, and every tensor but `saved` has the input's
// dtype.
#include <type_traits>

#include "ops/op_context.h"
#include "ops/registration.h"

namespace deepembed::ops {
namespace {

// The arguments of one pass, as BasicRecurrentForward<Real> or BasicRecurrentBackward<Real>.
template <template <class> class Pass, class Real>
class RecurrentOp {
 public:
  static constexpr bool kUsesTensorCores = std::is_void_v<Real>;

  RecurrentOp(const Tensor& input, const OptionalTensor& h0, const OptionalTensor& c0,
              const OptionalTensor& lengths, const Tensor& weight_ih, const Tensor& weight_hh,
              int64_t cell, bool batch_first, bool reverse, const std::vector<int64_t>& tile_config)
      : context(input), real_type_(kUsesTensorCores ? input.scalar_type() : ScalarType::Float) {
    require_rank(input, "input", 3);
    require_rank(weight_ih, "weight_ih", 2);
    require_rank(weight_hh, "weight_hh", 2);
    require(cell >= 0 && cell <= static_cast<int64_t>(CellType::kGru),
            "cell must be 0, 1 or 2, but is ", cell);
    args.cell = static_cast<CellType>(cell);
    args.storage = context.get_storage(input, "input");
    args.step_count = input.size(batch_first ? 1 : 0);
    args.batch_size = input.size(batch_first ? 0 : 1);
    args.input_size = weight_ih.size(1);
    args.hidden_size = weight_hh.size(1);
    args.batch_first = batch_first;
    args.reverse = reverse;
    require(args.step_count > 0, "the sequence must have at least one step");
    require(args.input_size > 0 && args.hidden_size > 0,
            "input_size and hidden_size must be positive, but are ", args.input_size, " and ",
            args.hidden_size);
    require(input.size(2) == args.input_size, "input has ", input.size(2),
            " features, but the layer takes ", args.input_size);
    if (kUsesTensorCores) read_tile_config(tile_config);
    args.input = context.read_tensor(input, "input", input.sizes(), input.scalar_type());
    args.lengths = static_cast<const int64_t*>(
        context.read_tensor(lengths, "lengths", {args.batch_size}, ScalarType::Long));
    args.h0 = read_state(h0, "h0");
    args.c0 = read_state(c0, "c0");
    args.weight_ih = read_real(weight_ih, "weight_ih", {count_gate_rows(), args.input_size});
    args.weight_hh = read_real(weight_hh, "weight_hh", {count_gate_rows(), args.hidden_size});
  }

  int64_t count_gate_rows() const { return count_weight_gates(args.cell) * args.hidden_size; }

  std::vector<int64_t> get_saved_shape() const {
    if (kUsesTensorCores) {
      return {args.step_count, round_up(args.batch_size, kTileRows),
              kTensorCoreSavedPerUnit * tile.hidden_size};
    }
    return {args.step_count, args.batch_size, kSavedPerUnit * get_saved_width(args.hidden_size)};
  }

  template <class Source>
  const Real* read_real(const Source& tensor, TensorName name, Shape shape) {
    return static_cast<const Real*>(context.read_tensor(tensor, name, shape, real_type_));
  }
  const Real* read_state(const OptionalTensor& tensor, TensorName name) {
    return read_real(tensor, name, {args.batch_size, args.hidden_size});
  }

  Tensor make_real(Real*& data, Shape shape, bool is_required) const {
    return context.allocate_result(data, shape, real_type_, is_required);
  }
  Tensor make_state(Real*& data, bool is_required = true) const {
    return make_real(data, {args.batch_size, args.hidden_size}, is_required);
  }

  OpContext context;
  Pass<Real> args{};
  TileConfig tile{};

 private:
  void read_tile_config(const std::vector<int64_t>& fields) {
    require(get_active_kernels().tensor_core_forward, "this device takes no tile_config");
    require(fields.size() == 3, "tile_config must hold 3 values, but holds ", fields.size());
    tile = {fields[0], fields[1] != 0, fields[2]};
    require(args.hidden_size <= tile.hidden_size && tile.hidden_size <= INT16_MAX &&
                (!tile.is_fused || args.input_size <= tile.hidden_size),
            "a tile_config of hidden size ", tile.hidden_size, " does not fit the layer");
    require(args.cell != CellType::kReluLstm && args.batch_size > 0,
            "a tile_config needs a tanh cell and at least one row");
  }

  ScalarType real_type_;
};

std::tuple<Tensor, Tensor, Tensor, Tensor> recurrent_forward(
    const Tensor& input, const OptionalTensor& h0, const OptionalTensor& c0,
    const OptionalTensor& lengths, const Tensor& weight_ih, const Tensor& weight_hh,
    const OptionalTensor& bias_ih, const OptionalTensor& bias_hh, int64_t cell, bool batch_first,
    bool reverse, bool last_only, bool save, const std::vector<int64_t>& tile_config) {
  const auto run = [&]<class Real>() {
    RecurrentOp<BasicRecurrentForward, Real> op(input, h0, c0, lengths, weight_ih, weight_hh, cell,
                                                batch_first, reverse, tile_config);
    auto& args = op.args;
    args.bias_ih = op.read_real(bias_ih, "bias_ih", {op.count_gate_rows()});
    args.bias_hh = op.read_real(bias_hh, "bias_hh", {op.count_gate_rows()});
    std::tuple results{
        op.context.allocate_result(args.output,
                                   {args.step_count, args.batch_size, args.hidden_size},
                                   input.scalar_type(), !last_only),
        op.make_state(args.h_n),
        op.make_state(args.c_n),
        op.context.allocate_result(args.saved, op.get_saved_shape(), ScalarType::Float, save),
    };
    if constexpr (std::is_void_v<Real>) {
      get_active_kernels().tensor_core_forward(args, op.tile, op.context);
    } else {
      get_active_kernels().recurrent_forward(args, op.context);
    }
    return results;
  };
  return tile_config.empty() ? run.operator()<float>() : run.operator()<void>();
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> recurrent_backward(
    const OptionalTensor& grad_output, const OptionalTensor& grad_h_n,
    const OptionalTensor& grad_c_n, const Tensor& saved, const Tensor& input,
    const OptionalTensor& h0, const OptionalTensor& c0, const OptionalTensor& lengths,
    const Tensor& weight_ih, const Tensor& weight_hh, int64_t cell, bool batch_first, bool reverse,
    bool needs_input_grad, bool needs_weight_grads, const std::vector<int64_t>& tile_config) {
  const auto run = [&]<class Real>() {
    RecurrentOp<BasicRecurrentBackward, Real> op(input, h0, c0, lengths, weight_ih, weight_hh, cell,
                                                 batch_first, reverse, tile_config);
    auto& args = op.args;
    const ScalarType type = input.scalar_type();
    args.saved = op.context.read_floats(saved, "saved", op.get_saved_shape());
    args.grad_output = op.context.read_tensor(
        grad_output, "grad_output", {args.step_count, args.batch_size, args.hidden_size}, type);
    args.grad_h_n = op.read_state(grad_h_n, "grad_h_n");
    args.grad_c_n = op.read_state(grad_c_n, "grad_c_n");
    std::tuple results{
        op.context.allocate_result(args.grad_input, input.sizes(), type, needs_input_grad),
        op.make_state(args.grad_h0, h0.has_value()),
        op.make_state(args.grad_c0, c0.has_value()),
        op.make_real(args.grad_weight_ih, weight_ih.sizes(), needs_weight_grads),
        op.make_real(args.grad_weight_hh, weight_hh.sizes(), needs_weight_grads),
        op.make_real(args.grad_bias_ih, {op.count_gate_rows()}, needs_weight_grads),
        op.make_real(args.grad_bias_hh, {op.count_gate_rows()}, needs_weight_grads),
    };
    if constexpr (std::is_void_v<Real>) {
      get_active_kernels().tensor_core_backward(args, op.tile, op.context);
    } else {
      get_active_kernels().recurrent_backward(args, op.context);
    }
    return results;
  };
  return tile_config.empty() ? run.operator()<float>() : run.operator()<void>();
}

}  // namespace

DE_REGISTER_OP(recurrent_forward,
               "(Tensor input, Tensor? h0, Tensor? c0, Tensor? lengths, Tensor weight_ih,"
               " Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, int cell, bool batch_first,"
               " bool reverse, bool last_only, bool save, int[] tile_config)"
               " -> (Tensor, Tensor, Tensor, Tensor)")
DE_REGISTER_OP(recurrent_backward,
               "(Tensor? grad_output, Tensor? grad_h_n, Tensor? grad_c_n, Tensor saved,"
               " Tensor input, Tensor? h0, Tensor? c0, Tensor? lengths, Tensor weight_ih,"
               " Tensor weight_hh, int cell, bool batch_first, bool reverse, bool needs_input_grad,"
               " bool needs_weight_grads, int[] tile_config)"
               " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")

}  // namespace deepembed::ops
