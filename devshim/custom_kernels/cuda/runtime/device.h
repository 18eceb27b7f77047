// What a running kernel calls. Both builds have it, and define `InRuntime` first.
#pragma once

#include <cstdarg>

#include "block.h"
#include "exponential.h"
#include "traps.h"

DEVSHIM_PER_BLOCK uint3 threadIdx, blockIdx;
DEVSHIM_PER_BLOCK dim3 blockDim, gridDim;
__attribute__((aligned(128))) DEVSHIM_PER_BLOCK char devshim_dynamic_shared[devshim::kDynamicSharedBytes];

namespace devshim {

DEVSHIM_PER_BLOCK Queue queue;

Votes barrier(bool vote) {
  const InRuntime scope;
  return Block::running->barrier(vote);
}

uint64_t shuffle(unsigned mask, uint64_t value, unsigned source_lane) {
  const InRuntime scope;
  const Block::Exchanged& all = Block::running->exchange(mask, value);
  // CUDA leaves an absent lane's value undefined. Sums over a short warp count on the zero that GPUs give.
  return all.lanes >> source_lane % 32 & 1 ? all.values[source_lane % 32] : 0;
}

Ballot ballot(unsigned mask, uint64_t value, uint64_t wanted) {
  const InRuntime scope;
  const Block::Exchanged& all = Block::running->exchange(mask, value);
  unsigned matching = 0;
  for (unsigned lane = 0; lane < 32; ++lane) matching |= unsigned(all.values[lane] == wanted) << lane;
  return {matching & all.lanes, all.lanes};
}

unsigned active_lanes(int line) {
  const InRuntime scope;
  scope.converge();
  return Block::running->active_lanes(line);
}

void spin() {
  const InRuntime scope;
  if (Block::running && !Block::running->launch().is_in_vectors) Block::running->spin();
}

void fail(const char* what, Line line) {
  const InRuntime scope;
  // A function for both sides may have been called by the host.
  if (!Block::running) throw std::runtime_error(place(line) + "host code " + what);
  Block::running->launch().fail(line, what);
  Block::running->abandon();
}

void unsupported(const char* feature, Line line) {
  char what[200];
  snprintf(what, sizeof(what),
           "uses %s, which cannot run on the CPU; choose the program's plain PyTorch path if it has one", feature);
  fail(what, line);
}

// GCC's scalar code would give another value than a GPU does. Each build defines the first of these.
void on_undefined(Line line, const char* what);

inline void fail_as_undefined(Line line, const char* what) {
  char message[300];
  snprintf(message, sizeof(message),
           "%s, and GCC's code for this kernel cannot give a GPU's result; build it with CXX=clang++", what);
  fail(message, line);
}

// The start of what UndefinedBehaviorSanitizer passes.
struct SourceLocation {
  const char* file;
  int line;
};

std::vector<Variable>& variables() {
  static std::vector<Variable> all;
  return all;
}

DeviceVariable::DeviceVariable(const char* name, const char* unit, const volatile void* address, size_t size) {
  variables().push_back({name, unit, const_cast<void*>(address), size});
}

}  // namespace devshim

extern "C" void __ubsan_handle_float_cast_overflow(const devshim::SourceLocation* where, void*) {
  devshim::on_undefined({where->file, where->line}, "converts a float to an integer type that cannot hold it");
}
extern "C" void __ubsan_handle_shift_out_of_bounds(const devshim::SourceLocation* where, void*, void*) {
  devshim::on_undefined({where->file, where->line}, "shifts an integer by its width or more");
}

// The linker sends the calls of these here.
extern "C" int __wrap_printf(const char* format, ...) {
  const devshim::InRuntime scope;
  va_list arguments;
  va_start(arguments, format);
  char* text;
  const int size = vasprintf(&text, format, arguments);
  va_end(arguments);
  if (size < 0) return size;
  std::string* const held = devshim::Block::running ? devshim::Block::running->launch().held_output : nullptr;
  held ? void(held->append(text, size)) : void(fwrite(text, 1, size, stdout));
  free(text);
  return size;
}
extern "C" float __wrap_expf(float x) { return devshim::exp_e(x); }
extern "C" float __wrap_exp2f(float x) { return devshim::exp_two(x); }
extern "C" [[noreturn]] void __real___assert_fail(const char*, const char*, unsigned, const char*);
extern "C" void __wrap___assert_fail(const char* condition, const char* file, unsigned line, const char* function) {
  if (!devshim::Block::running) __real___assert_fail(condition, file, line, function);
  char what[400];
  snprintf(what, sizeof(what), "failed the assertion `%s`", condition);
  devshim::fail(what, {file, int(line)});
}
