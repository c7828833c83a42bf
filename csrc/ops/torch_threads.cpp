#include "ops/torch_threads.h"

#include <torch/csrc/stable/ops.h>

namespace deepembed::ops {
namespace {

class TorchThreadPool final : public ThreadPool {
 public:
  int64_t get_thread_count() const override { return torch::stable::get_num_threads(); }

  void run_tasks(int64_t count, const std::function<void(int64_t)>& task) override {
    torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) task(index);
    });
  }
};

}  // namespace

ThreadPool& get_torch_thread_pool() {
  static TorchThreadPool pool;
  return pool;
}

}  // namespace deepembed::ops
