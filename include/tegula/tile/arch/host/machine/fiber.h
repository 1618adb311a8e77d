// Fibers: threads of control that share one thread of the host and change places in a few instructions.
#pragma once

#include <cstddef>
#include <new>

#include <sys/mman.h>
#include <ucontext.h>

namespace tegula::tile::host {

/// Where a suspended thread of control goes on. Unlike `swapcontext`, a switch makes no system call.
class Continuation {
 public:
  /// Suspends the caller here, and goes on with `next`.
  [[gnu::noinline]] void switch_to(Continuation& next) {
    if (__builtin_setjmp(registers_) == 0) next.resume();
  }

 protected:
  ucontext_t* start_ = nullptr;  ///< Set until the first switch to it.

 private:
  [[gnu::noinline, noreturn]] void resume() {
    if (const ucontext_t* start = start_) {
      start_ = nullptr;
      setcontext(start);
    }
    __builtin_longjmp(registers_, 1);
  }

  void* registers_[5] = {};
};

class Fiber : public Continuation {
 public:
  /// `body` never returns. Fibers with different numbers keep their busiest bytes in different cache sets.
  Fiber(void (*body)(), int number)
      : stack_(mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (stack_ == MAP_FAILED) throw std::bad_alloc();
    madvise(stack_, stack_bytes, MADV_NOHUGEPAGE);
    const size_t usable = stack_bytes - sizeof(ucontext_t) - static_cast<size_t>(number % 128) * 320;
    start_ = new (static_cast<std::byte*>(stack_) + usable) ucontext_t;
    getcontext(start_);
    start_->uc_stack = {.ss_sp = stack_, .ss_size = usable};
    makecontext(start_, body, 0);
  }
  ~Fiber() { munmap(stack_, stack_bytes); }
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

 private:
  // Pages are given out as they are touched, so the size costs only addresses.
  static constexpr size_t stack_bytes = size_t{1} << 20;

  void* stack_;
};

}  // namespace tegula::tile::host
