// Fibers: stacks, and the switch between them. x86-64 has a switch of its own, since ucontext's makes a system call.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <vector>

#if !defined(__x86_64__) || defined(DEVSHIM_PORTABLE_FIBERS)
#include <ucontext.h>
#endif

namespace devshim {

// CUDA allows a thread 512 KiB of locals. The odd size keeps the tops of the stacks out of one cache set.
constexpr size_t kStackBytes = (576 << 10) + 448;

#if defined(__x86_64__) && !defined(DEVSHIM_PORTABLE_FIBERS)

struct Context {
  void *stack_pointer, *frame_pointer, *next_instruction;

  void begin_at(void (*entry)(), char* stack) {
    // As after a call, the stack is 8 bytes short of aligned.
    *this = {stack + kStackBytes - 8, nullptr, reinterpret_cast<void*>(entry)};
  }
};

// Saves only the two pointers. The compiler saves whichever of the other registers are in use.
__attribute__((always_inline)) inline void switch_context(Context* from, Context* to) {
  __asm__ __volatile__(
      "lea 1f(%%rip), %%rax\n"
      "mov %%rsp, 0(%0)\n"
      "mov %%rbp, 8(%0)\n"
      "mov %%rax, 16(%0)\n"
      "mov 0(%1), %%rsp\n"
      "mov 8(%1), %%rbp\n"
      "jmp *16(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "memory", "cc", "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13",
        "xmm14", "xmm15");
}

#else

struct Context {
  ucontext_t saved;

  void begin_at(void (*entry)(), char* stack) {
    getcontext(&saved);
    saved.uc_stack.ss_sp = stack;
    saved.uc_stack.ss_size = kStackBytes;
    saved.uc_link = nullptr;
    makecontext(&saved, entry, 0);
  }
};

inline void switch_context(Context* from, Context* to) { swapcontext(&from->saved, &to->saved); }

#endif

// Stacks are mapped a warp's worth at a time, since a process may have only so many mappings.
class Stacks {
 public:
  ~Stacks() {
    for (char* chunk : chunks_) munmap(chunk, kPerChunk * kStackBytes);
  }

  // Null if there is no memory.
  char* take() {
    if (free_.empty() && !grow()) return nullptr;
    char* const stack = free_.back();
    free_.pop_back();
    return stack;
  }

  void give_back(char* stack) { free_.push_back(stack); }

  // For fibers that will never be resumed.
  void give_back_all() {
    free_.clear();
    for (char* chunk : chunks_) add(chunk);
  }

 private:
  static constexpr size_t kPerChunk = 32;

  bool grow() {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* const chunk = mmap(nullptr, kPerChunk * kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (chunk == MAP_FAILED) return false;
    // Only the top of each stack is ever touched.
    madvise(chunk, kPerChunk * kStackBytes, MADV_NOHUGEPAGE);
    chunks_.push_back(static_cast<char*>(chunk));
    add(chunks_.back());
    return true;
  }

  void add(char* chunk) {
    for (size_t at = 0; at < kPerChunk; ++at) free_.push_back(chunk + at * kStackBytes);
  }

  std::vector<char*> chunks_, free_;
};

}  // namespace devshim
