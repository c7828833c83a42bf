// A stack that the emulator can leave and resume, for each CUDA thread.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  // Runs until the fiber suspends. The first call starts `entry`, which must never return.
  void resume(void (*entry)());

  // Returns from the current fiber's `resume`.
  static void suspend();

 private:
  static void start();
  void switch_to(Fiber& target, void* start_context = nullptr);
  void finish_switch(void* fake_stack) const;

  void* registers_[5];
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
};

}  // namespace emulator
