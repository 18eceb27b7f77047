// One launch, as the fast build and the lockstep build both see it.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "devshim/kernel.h"
#include "journal.h"
#include "vector_kernel.h"

namespace devshim {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kDynamicSharedBytes = 228 << 10;

// The order in which a block's threads take their turns, each running until it has to wait.
enum Order { kRising, kFalling };

// What the trials of a kernel have found.
struct Races {
  // Whether turns in this order would give other values than a GPU's lockstep does.
  bool breaks[2] = {};
  bool are_in_global_memory = false;
  bool are_between_blocks = false;

  bool need_lockstep() const { return breaks[kRising] && breaks[kFalling]; }
  Order safe_order() const { return breaks[kRising] && !breaks[kFalling] ? kFalling : kRising; }
};

// torch's threads. `run` has the signature of GOMP_parallel.
struct Team {
  unsigned size;
  void (*run)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
};

// The kernel compiled to vectors, or null.
struct Vectors {
  const VectorKernel* kernel;
  const unsigned long* symbols;
};

inline std::string place(Line line) { return std::string(line.file) + ":" + std::to_string(line.number) + ": "; }

struct Launch {
  const Kernel& kernel;
  Config config;
  const void* closure;
  Team team;
  Races races;
  Vectors vectors{};
  bool is_in_vectors = false, lost_vectors = false;
  // What the trial overwrote.
  Journal journal;
  // What blocks print goes here, if they will run again.
  std::string* held_output = nullptr;
  // The kernel in the lockstep build, for one thread.
  void (*run_in_lockstep)(const void* closure) = nullptr;

  std::atomic<uint64_t> next_block{0};
  // The OS threads that have a block, and are doing more than spin.
  std::atomic<int> busy_workers{0};
  std::atomic<bool> has_failed{false};
  std::mutex mutex;
  std::string error;
  std::set<std::string> warnings;

  uint64_t blocks() const { return uint64_t(config.grid.x) * config.grid.y * config.grid.z; }
  unsigned threads() const { return config.block.x * config.block.y * config.block.z; }
  std::string describe(Line line, const std::string& what) const {
    return place(line) + "the CUDA kernel " + kernel.name + " " + what;
  }
  void fail(Line line, const std::string& what) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (!has_failed.exchange(true)) error = describe(line, what);
  }
  void warn(Line line, const std::string& what) {
    const std::lock_guard<std::mutex> lock(mutex);
    warnings.insert(describe(line, what));
  }
};

struct Variable {
  const char *name, *unit;
  void* address;
  size_t size;
};
std::vector<Variable>& variables();

// What the lockstep build exports.
struct LockstepBuild {
  // Runs the first blocks, and adds what it finds to `launch.races`. False if it could not watch one to its end.
  // If the launch has vectors, the journal has all that it wrote, and it leaves such a block unfinished.
  bool (*trial)(Launch& launch);
  // Runs the other blocks.
  void (*run)(Launch& launch);
  std::vector<Variable>& (*variables)();
};

}  // namespace devshim
