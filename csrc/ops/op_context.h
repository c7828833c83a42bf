// The context of one op call: validates tensors, converts them to pointers, and provides the
// kernel's scratch memory, threads and stream.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <vector>

#include "core/kernels.h"

namespace deepembed::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

// Python sees std::runtime_error as RuntimeError, and std::invalid_argument as ValueError.
template <class Error = std::runtime_error, class... Fragments>
void require(bool condition, const Fragments&... message) {
  if (condition) return;
  std::ostringstream text;
  (text << ... << message);
  throw Error(text.str());
}

// A tensor's name in messages; `index` is its position in a list argument, or -1.
struct TensorName {
  TensorName(const char* text, int64_t index = -1) : text(text), index(index) {}
  const char* text;
  int64_t index;
};

std::ostream& operator<<(std::ostream& stream, TensorName name);

// The message of this thread's last failed shim call, or `fallback` before torch 2.13.
std::string get_shim_error(const std::string& fallback);

void require_rank(const Tensor& tensor, TensorName name, int64_t rank);

std::vector<int64_t> replace_last_size(const Tensor& tensor, int64_t size);

class OpContext final : public Context {
 public:
  // Every other tensor of the call must be on the device of `first`, which becomes current.
  explicit OpContext(const Tensor& first);

  Storage get_storage(const Tensor& tensor, TensorName name) const;

  // Contiguous data, copied if need be, and valid while both the call and the tensor live.
  const void* read_tensor(const Tensor& tensor, TensorName name, Shape shape, ScalarType type);
  const void* read_tensor(const OptionalTensor& tensor, TensorName name, Shape shape,
                          ScalarType type) {
    return tensor ? read_tensor(*tensor, name, shape, type) : nullptr;
  }
  template <class Source>
  const float* read_floats(const Source& tensor, TensorName name, Shape shape) {
    return static_cast<const float*>(read_tensor(tensor, name, shape, ScalarType::Float));
  }

  // Data that the kernel updates in place.
  void* get_mutable_data(const Tensor& tensor, TensorName name, Shape shape, ScalarType type) const;

  // Allocates an uninitialized result and sets `data`. Unless `is_required`, the shape is [0] and
  // `data` is null.
  template <class Element>
  Tensor allocate_result(Element*& data, Shape shape, ScalarType type = ScalarType::Float,
                         bool is_required = true) const {
    Tensor tensor = is_required ? allocate_tensor(shape, type) : allocate_tensor({0}, type);
    data = is_required ? static_cast<Element*>(tensor.data_ptr()) : nullptr;
    return tensor;
  }

  Dropout make_dropout(const OptionalTensor& seed, double probability);

  int64_t get_thread_count() const override;
  void run_tasks(int64_t count, const std::function<void(int64_t)>& task) override;
  void* get_stream() const override;

 private:
  void* allocate(int64_t bytes) override;
  void check_tensor(const Tensor& tensor, TensorName name, Shape shape, ScalarType type) const;
  Tensor allocate_tensor(Shape shape, ScalarType type) const;

  int32_t device_type_, device_index_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> temporaries_;
};

}  // namespace deepembed::ops
