// Cooperative threads. On x86-64 a switch only swaps registers; ucontext, used elsewhere, also
// makes a system call, and is some forty times slower.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

class Fiber {
 public:
  // The calling thread itself.
  Fiber() = default;

  // `entry` must not return.
  explicit Fiber(void (*entry)()) : stack_(new std::byte[kStackBytes]) {
#ifdef __x86_64__
    // Six saved registers, the address to return to, and a word that aligns the stack as a call
    // does.
    context_ = reinterpret_cast<void**>(stack_.get() + kStackBytes) - 8;
    context_[6] = reinterpret_cast<void*>(entry);
    context_[7] = nullptr;
#else
    getcontext(&context_);
    context_.uc_stack = {.ss_sp = stack_.get(), .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&context_, entry, 0);
#endif
  }

  void switch_to(Fiber& next) {
#ifdef __x86_64__
    swap_stacks(&context_, next.context_);
#else
    swapcontext(&context_, &next.context_);
#endif
  }

 private:
  // Not a multiple of a page, or the tops of all stacks would compete for the same cache sets.
  static constexpr size_t kStackBytes = (size_t{128} << 10) + 560;

  std::unique_ptr<std::byte[]> stack_;
#ifdef __x86_64__
  void** context_ = nullptr;

  [[gnu::naked, gnu::noipa]] static void swap_stacks(void*** /*save*/, void** /*load*/) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
  }
#else
  ucontext_t context_{};
#endif
};

}  // namespace emulator
