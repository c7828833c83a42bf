#include "ops/op_context.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>

#include "ops/torch_threads.h"

namespace deepembed::ops {
namespace {

std::string format_shape(Shape shape) {
  std::string text = "[";
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += (axis ? ", " : "") + std::to_string(shape[axis]);
  }
  return text + "]";
}

std::pair<int32_t, int32_t> get_device(const Tensor& tensor) {
  int32_t type, index;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor.get(), &index));
  return {type, index};
}

// Faulting in a fresh buffer 4 KiB at a time can cost more than the arithmetic that fills it.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<intptr_t>(data);
  const int64_t start = round_up(address, kHugePage);
  madvise(reinterpret_cast<void*>(start), (address + bytes - start) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, TensorName name) {
  stream << name.text;
  return name.index < 0 ? stream : stream << ' ' << name.index;
}

std::string get_shim_error(const std::string& fallback) {
  // Looked up at run time, because it is newer than the targeted ABI.
  static const auto get_message = reinterpret_cast<const char* (*)()>(
      dlsym(RTLD_DEFAULT, "torch_exception_get_what_without_backtrace"));
  return get_message ? get_message() : fallback;
}

void require_rank(const Tensor& tensor, TensorName name, int64_t rank) {
  require(tensor.dim() == rank, name, " must have ", rank, " dimensions, but has ", tensor.dim());
}

std::vector<int64_t> replace_last_size(const Tensor& tensor, int64_t size) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape.back() = size;
  return shape;
}

OpContext::OpContext(const Tensor& first) {
  std::tie(device_type_, device_index_) = get_device(first);
#ifdef DEEPEMBED_CUDA_OPS
  require(first.is_cuda(), "the tensors are not all on the same device");
  guard_.emplace(device_index_);
#endif
  if (const auto raise_errors = get_active_kernels().raise_data_errors) raise_errors();
}

Storage OpContext::get_storage(const Tensor& tensor, TensorName name) const {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Float) return Storage::kFloat32;
  const bool is_half = type == ScalarType::BFloat16 || type == ScalarType::Half;
  require(is_half && get_active_kernels().stores_half_precision, name, " has dtype ", type,
          ", which this device's kernels do not take");
  return type == ScalarType::Half ? Storage::kFloat16 : Storage::kBFloat16;
}

void OpContext::check_tensor(const Tensor& tensor, TensorName name, Shape shape,
                             ScalarType type) const {
  require(get_device(tensor) == std::pair(device_type_, device_index_), name,
          " is not on the same device as the other tensors");
  require(tensor.scalar_type() == type, name, " must have dtype ", type, ", but has ",
          tensor.scalar_type());
  if (!tensor.sizes().equals(shape)) {
    require(false, name, " must have shape ", format_shape(shape), ", but has ",
            format_shape(tensor.sizes()));
  }
}

const void* OpContext::read_tensor(const Tensor& tensor, TensorName name, Shape shape,
                                   ScalarType type) {
  check_tensor(tensor, name, shape, type);
  if (tensor.is_contiguous()) return tensor.const_data_ptr();
  return temporaries_.emplace_back(torch::stable::contiguous(tensor)).const_data_ptr();
}

void* OpContext::get_mutable_data(const Tensor& tensor, TensorName name, Shape shape,
                                  ScalarType type) const {
  check_tensor(tensor, name, shape, type);
  require(tensor.is_contiguous(), name, " is updated in place, so it must be contiguous");
  return tensor.mutable_data_ptr();
}

Tensor OpContext::allocate_tensor(Shape shape, ScalarType type) const {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
  }
  // Cheaper than a boxed call of aten::empty, which shows with many small tables.
  AtenTensorHandle handle;
  const auto dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  const AOTITorchError error = aoti_torch_empty_strided(
      shape.size(), shape.data(), strides.data(), dtype, device_type_, device_index_, &handle);
  if (error) {
    require(false, get_shim_error("out of memory for a tensor of shape " + format_shape(shape)));
  }
  Tensor tensor(handle);
  if (tensor.is_cpu()) prefer_huge_pages(tensor.data_ptr(), tensor.numel() * tensor.element_size());
#ifdef DEEPEMBED_POISON
  // In the tests' libraries, memory that a kernel does not write reads as NaN.
  std::fill_n(static_cast<char*>(tensor.data_ptr()), tensor.numel() * tensor.element_size(), -1);
#endif
  return tensor;
}

void* OpContext::allocate(int64_t bytes) {
  return temporaries_.emplace_back(allocate_tensor({bytes}, ScalarType::Byte)).data_ptr();
}

Dropout OpContext::make_dropout(const OptionalTensor& seed, double probability) {
  require<std::invalid_argument>(probability >= 0 && probability <= 1,
                                 "dropout must be between 0 and 1, but is ", probability);
  if (probability == 0) return {};
  require(seed.has_value(), "dropout needs a seed");
  return {static_cast<const int64_t*>(read_tensor(seed, "seed", {1}, ScalarType::Long)),
          static_cast<uint32_t>(std::ceil(probability * 65536)),
          probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0.0f};
}

int64_t OpContext::get_thread_count() const { return get_torch_thread_pool().get_thread_count(); }

void OpContext::run_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  get_torch_thread_pool().run_tasks(count, task);
}

}  // namespace deepembed::ops
