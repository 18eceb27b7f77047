// A GPU gives some value for an integer division by zero, and an error for a bad address. The CPU would end the
// process.
#pragma once

#include <signal.h>
#include <ucontext.h>

#include "block.h"

namespace devshim::traps {

inline struct sigaction previous[NSIG];
// Set by the handler, where nothing more is safe.
inline std::atomic<bool> has_divided_by_zero{false};

#ifdef __x86_64__
// Steps over a div or idiv, and leaves all ones, as NVIDIA's division does.
inline void skip_division(mcontext_t& machine) {
  const uint8_t* code = reinterpret_cast<const uint8_t*>(machine.gregs[REG_RIP]);
  // Prefixes come first, and then the opcode, which is F6 or F7.
  while ((*code++ & 0xfe) != 0xf6) {
  }
  const unsigned mode = *code >> 6, operand = *code & 7;
  ++code;
  const unsigned base = mode != 3 && operand == 4 ? *code++ & 7 : operand;
  code += mode == 1 ? 1 : mode == 2 || (mode == 0 && base == 5) ? 4 : 0;
  machine.gregs[REG_RIP] = reinterpret_cast<greg_t>(code);
  machine.gregs[REG_RAX] = machine.gregs[REG_RDX] = -1;
}
#endif

inline void pass_on(int number, siginfo_t* info, void* context) {
  const struct sigaction& action = previous[number];
  if (action.sa_flags & SA_SIGINFO) return action.sa_sigaction(number, info, context);
  if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) return action.sa_handler(number);
  sigaction(number, &action, nullptr);
  raise(number);
}

inline void handle(int number, siginfo_t* info, void* context) {
  if (!Block::running || info->si_code <= 0) return pass_on(number, info, context);
#ifdef __x86_64__
  if (number == SIGFPE) {
    has_divided_by_zero = true;
    return skip_division(static_cast<ucontext_t*>(context)->uc_mcontext);
  }
#endif
  fail("accessed memory at an illegal or misaligned address", Block::running->launch().kernel.line);
}

inline void report(Launch& launch) {
  if (!has_divided_by_zero.exchange(false)) return;
  launch.warn(launch.kernel.line, "divides an integer by zero; it goes on with an arbitrary value, as on a GPU");
}

inline void install() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action = {};
    action.sa_sigaction = handle;
    // The handler may never return, so the signal must not stay blocked.
    action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    for (const int number : {SIGFPE, SIGSEGV, SIGBUS}) sigaction(number, &action, &previous[number]);
  });
}

}  // namespace devshim::traps
