#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda/data_errors.cuh"
#include "cuda/entry_points.h"

namespace deepembed::cuda {
namespace {

// Any further sources share one more record, and their errors name no op.
constexpr size_t kMaxSources = 4096;
constexpr size_t kMaxListedTables = 32;

__device__ int has_reported_error;

struct PinnedRecords {
  int is_pending;
  DataErrors records[kMaxSources + 1];
};

enum class Layer { kEmbedding, kSparseAdam, kLstm, kGru };

struct ErrorSource {
  Layer layer;
  bool is_backward;
  std::vector<int64_t> sizes;  // each table's cardinality and width, or input_size and hidden_size

  auto operator<=>(const ErrorSource&) const = default;
};

// Each device has its own, so that an op never raises or clears another device's error.
struct Registry {
  PinnedRecords* pinned = nullptr;
  std::map<ErrorSource, size_t> record_indices;
};

std::mutex registries_mutex;

// Of the current device. The caller holds registries_mutex.
Registry& get_registry() {
  static std::map<int, Registry> registries;
  int device;
  check_cuda(cudaGetDevice(&device));
  return registries[device];
}

PinnedRecords* allocate_records() {
  // Pinning memory is otherwise an error while a graph is being captured.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check_cuda(cudaThreadExchangeStreamCaptureMode(&mode));
  void *memory, *has_reported;
  cudaError_t status = cudaGetSymbolAddress(&has_reported, has_reported_error);
  if (status == cudaSuccess) {
    status =
        cudaHostAlloc(&memory, sizeof(PinnedRecords), cudaHostAllocPortable | cudaHostAllocMapped);
  }
  check_cuda(cudaThreadExchangeStreamCaptureMode(&mode));
  check_cuda(status);
  auto* pinned = new (memory) PinnedRecords{};
  for (DataErrors& record : pinned->records) {
    for (ErrorReport* report :
         {&record.index, &record.length, &record.row, &record.offset, &record.weight}) {
      report->flags = {&pinned->is_pending, static_cast<int*>(has_reported)};
    }
  }
  return pinned;
}

DataErrors* get_record(ErrorSource source) {
  const std::lock_guard lock(registries_mutex);
  auto& [pinned, record_indices] = get_registry();
  if (!pinned) pinned = allocate_records();
  DataErrors* records = pinned->records;
  if (record_indices.size() == kMaxSources && !record_indices.contains(source)) {
    return &records[kMaxSources];
  }
  const size_t next_index = record_indices.size();
  return &records[record_indices.try_emplace(std::move(source), next_index).first->second];
}

template <class Arguments>
DataErrors* get_record(const Arguments& args, bool is_backward, Layer layer = Layer::kEmbedding) {
  std::vector<int64_t> sizes;
  sizes.reserve(2 * args.tables.size());
  for (const auto& table : args.tables) {
    sizes.push_back(table.cardinality);
    sizes.push_back(table.width);
  }
  return get_record({layer, is_backward, std::move(sizes)});
}

std::string describe_source(const ErrorSource& source) {
  const std::vector<int64_t>& sizes = source.sizes;
  std::string text = source.is_backward ? "backward pass of " : "forward pass of ";
  if (source.layer == Layer::kLstm || source.layer == Layer::kGru) {
    return text + (source.layer == Layer::kGru ? "a GRU" : "an LSTM") +
           " with input_size=" + std::to_string(sizes[0]) +
           " and hidden_size=" + std::to_string(sizes[1]);
  }
  text = source.layer == Layer::kSparseAdam ? "SparseAdam step" : text + "an embedding";
  text += " with table sizes ";
  const size_t table_count = sizes.size() / 2;
  for (size_t table = 0; table < std::min(table_count, kMaxListedTables); ++table) {
    text += (table ? ", " : "") + std::to_string(sizes[2 * table]) + "x" +
            std::to_string(sizes[2 * table + 1]);
  }
  if (table_count <= kMaxListedTables) return text;
  return text + " and " + std::to_string(table_count - kMaxListedTables) + " more";
}

std::string describe_record(size_t record_index) {
  for (const auto& [source, index] : get_registry().record_indices) {
    if (index == record_index) return describe_source(source);
  }
  return "call";
}

// Clears `report`, and returns the error that it described, if any.
template <class Error>
std::optional<Error> pop_error(ErrorReport& report, size_t record_index,
                               Error (*make_error)(int64_t, int64_t, int64_t)) {
  volatile longlong2& fields = report.fields;
  const uint64_t location = fields.y;
  if (location == 0) return std::nullopt;
  const Error error = make_error(location >> 32, fields.x, location & UINT32_MAX);
  fields.y = 0;
  return Error(std::string(error.what()) + " (found on the GPU by an earlier " +
               describe_record(record_index) + ")");
}

}  // namespace

DataErrors* get_data_errors(const EmbeddingForward& args) { return get_record(args, false); }
DataErrors* get_data_errors(const EmbeddingBackward& args) { return get_record(args, true); }

DataErrors* get_data_errors(const BagLookup& lookup, bool is_backward) {
  return get_record(lookup, is_backward);
}

DataErrors* get_data_errors(const SparseAdamStep& args) {
  return get_record(args, false, Layer::kSparseAdam);
}

DataErrors* get_data_errors(const RecurrentInput& layer, bool is_backward) {
  return get_record({layer.cell == CellType::kGru ? Layer::kGru : Layer::kLstm,
                     is_backward,
                     {layer.input_size, layer.hidden_size}});
}

ErrorFlags get_error_flags() {
  const std::lock_guard lock(registries_mutex);
  PinnedRecords*& pinned = get_registry().pinned;
  if (!pinned) pinned = allocate_records();
  return pinned->records[0].index.flags;
}

void raise_data_errors() {
  std::unique_lock lock(registries_mutex);
  const auto& [pinned, record_indices] = get_registry();
  if (!pinned) return;
  volatile int& is_pending = pinned->is_pending;
  if (!is_pending) return;
  // Queued kernels may see the same bad data, and would have it raised a second time.
  lock.unlock();
  if (cudaDeviceSynchronize() != cudaSuccess) cudaGetLastError();
  lock.lock();
  is_pending = 0;
  // One bad input often reaches several ops, so all reports are cleared and the first is raised.
  std::optional<std::out_of_range> index_error;
  std::optional<std::invalid_argument> value_error;
  for (size_t index = record_indices.size() + 1; index-- > 0;) {
    DataErrors& record = pinned->records[index];
    if (auto error = pop_error(record.index, index, make_index_error)) index_error = error;
    if (auto error = pop_error(record.length, index, make_length_error)) value_error = error;
    if (auto error = pop_error(record.row, index, make_row_error)) index_error = error;
    if (auto error = pop_error(record.weight, index, make_weight_error)) value_error = error;
    if (auto error = pop_error(record.offset, index, make_offset_error)) value_error = error;
  }
  if (index_error) throw *index_error;
  if (value_error) throw *value_error;
}

}  // namespace deepembed::cuda
