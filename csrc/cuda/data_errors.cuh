// Errors that only a kernel can detect, such as an out-of-range index. Synchronizing to check for
// one would stall the stream, and a device assert would invalidate the CUDA context. So the kernel
// writes a report to host memory and continues within bounds, and the next op raises the error.
#pragma once

#include "core/adam.h"
#include "core/embedding_bag.h"
#include "core/recurrent.h"
#include "cuda/runtime.cuh"

namespace deepembed::cuda {

// Shared by all the reports of a device.
struct ErrorFlags {
  int* is_pending;  // in host memory, so that an op with no error to raise reads one word
  // In device memory and never cleared. Until it is set, kernels skip the slow read of is_pending.
  int* has_reported;

  // Whether an earlier kernel found an error that the host has not raised yet.
  DE_DEVICE bool read_is_pending() const {
    return *has_reported && *static_cast<volatile int*>(is_pending);
  }
};

struct ErrorReport {
  // The bad value, then its column or row in the high half and its limit, never 0, in the low.
  longlong2 fields;
  ErrorFlags flags;
};

struct DataErrors {
  ErrorReport index, length;
  ErrorReport row, offset, weight;  // of pooled embeddings and sparse updates
};

// Host memory that every device can write. Each op and set of sizes has its own, which lives as
// long as the process, so the error names its source even after the replay of a CUDA graph.
DataErrors* get_data_errors(const EmbeddingForward& args);
DataErrors* get_data_errors(const EmbeddingBackward& args);
DataErrors* get_data_errors(const BagLookup& lookup, bool is_backward);
DataErrors* get_data_errors(const SparseAdamStep& args);
DataErrors* get_data_errors(const RecurrentInput& layer, bool is_backward);

// Of the current device. The optimizers read them, so that invalid data changes no parameter.
ErrorFlags get_error_flags();

DE_DEVICE void report_error(ErrorReport& report, int64_t value, int64_t location, int64_t limit) {
  // One 16-byte store, so that reports from different threads do not interleave.
  report.fields = make_longlong2(value, location << 32 | get_min<int64_t>(limit, UINT32_MAX));
  __threadfence_system();
  *report.flags.has_reported = 1;
  *report.flags.is_pending = 1;
}

}  // namespace deepembed::cuda
