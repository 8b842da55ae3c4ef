// A stack of its own for each CUDA thread, on x86-64. swapcontext would make a system call per switch.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstddef>
#include <new>

// Saves the stack pointer in *from and continues where `to` was saved.
extern "C" void emulator_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden emulator_switch_stacks
  .globl emulator_switch_stacks
emulator_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {

class Fiber {
 public:
  Fiber() = default;  // Stands for the caller's own stack.

  // The fiber will begin in `entry`, which first calls entered() and never returns.
  void restart(void (*entry)(), int index) {
    if (!bottom_) {
      size_ = kStackBytes;
      bottom_ = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (bottom_ == MAP_FAILED) throw std::bad_alloc();
    }
    char* end = static_cast<char*>(const_cast<void*>(bottom_)) + size_;
    if (pointer_) ASAN_UNPOISON_MEMORY_REGION(pointer_, end - static_cast<char*>(pointer_));  // Frames left behind.
    // Staggered, or the tops of all stacks would compete for the same cache sets.
    void** top = reinterpret_cast<void**>(end - index % 64 * 64);
    top[-1] = nullptr, top[-2] = reinterpret_cast<void*>(entry);
    pointer_ = top - 2 - kSavedRegisters;
  }

  void switch_to(Fiber& next) {
    previous_ = this;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(nullptr, next.bottom_, next.size_);
#endif
    emulator_switch_stacks(&pointer_, next.pointer_);
    entered();
  }

  static void entered() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(nullptr, &previous_->bottom_, &previous_->size_);
#endif
  }

 private:
  static constexpr size_t kStackBytes = 132 << 10;
  static constexpr int kSavedRegisters = 6;
  static inline Fiber* previous_;

  void* pointer_ = nullptr;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
};

}  // namespace emulator
