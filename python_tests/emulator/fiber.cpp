#include "fiber.h"

#include <ucontext.h>

#include <cstdlib>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 * 1024;

Fiber scheduler;
Fiber* current_fiber;
void (*current_entry)();

// swapcontext would make a system call at every barrier, so it only starts each fiber.
__attribute__((noinline, no_sanitize_address)) void jump_to(void** registers) {
  __builtin_longjmp(registers, 1);
}

}  // namespace

// AddressSanitizer must be told when the stack changes.
__attribute__((noinline, no_sanitize_address)) void Fiber::switch_to(Fiber& target,
                                                                     void* start_context) {
  void* fake_stack = nullptr;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(&fake_stack, target.stack_, target.stack_bytes_);
#endif
  if (__builtin_setjmp(registers_) == 0) {
    if (start_context) setcontext(static_cast<ucontext_t*>(start_context));
    jump_to(target.registers_);
  }
  finish_switch(fake_stack);
}

void Fiber::finish_switch([[maybe_unused]] void* fake_stack) const {
#ifdef __SANITIZE_ADDRESS__
  const bool is_from_scheduler = this != &scheduler;
  __sanitizer_finish_switch_fiber(fake_stack, is_from_scheduler ? &scheduler.stack_ : nullptr,
                                  is_from_scheduler ? &scheduler.stack_bytes_ : nullptr);
#endif
}

void Fiber::start() {
  current_fiber->finish_switch(nullptr);
  current_entry();
}

void Fiber::resume(void (*entry)()) {
  current_fiber = this;
  if (stack_) return scheduler.switch_to(*this);
  current_entry = entry;
  // Offsets keep the tops of the stacks from sharing one cache set.
  static size_t stack_count = 0;
  stack_ = std::malloc(stack_bytes_ = kStackBytes + stack_count++ % 64 * 320);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = const_cast<void*>(stack_), .ss_size = stack_bytes_};
  makecontext(&context, start, 0);
  scheduler.switch_to(*this, &context);
}

void Fiber::suspend() { current_fiber->switch_to(scheduler); }

}  // namespace emulator
