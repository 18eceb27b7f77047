// The runtime of an extension's fast build: it takes launches, has them tried for races, and runs them.
#include "python.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <optional>
#include <tuple>

#include "devshim/runtime_api.h"

namespace devshim {
// Only the lockstep build has anything to do here.
struct InRuntime {
  InRuntime() {}
  void converge() const {}
};
}  // namespace devshim

#include "device.h"
#include "vectors.h"

// The lockstep build, which is a shared library inside this one.
extern "C" const char devshim_lockstep_start[], devshim_lockstep_end[];

namespace devshim {

__thread cudaError_t last_error;

namespace {

__thread Configure* innermost_configure;
std::mutex tables_mutex;

const LockstepBuild& lockstep_build() {
  static const LockstepBuild* const build = [] {
    // The file stays open, or the loader would take the next library with its number for this one.
    const int file = memfd_create("devshim-lockstep", MFD_CLOEXEC);
    const ssize_t size = devshim_lockstep_end - devshim_lockstep_start;
    if (file < 0 || write(file, devshim_lockstep_start, size) != size) {
      throw std::runtime_error(std::string("a CUDA kernel's race check could not be loaded: ") + strerror(errno));
    }
    void* const library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (!library) throw std::runtime_error(std::string("a CUDA kernel's race check could not be loaded: ") + dlerror());
    return static_cast<const LockstepBuild*>(dlsym(library, "devshim_lockstep_build"));
  }();
  return *build;
}

void copy_variables(const std::vector<Variable>& from, const std::vector<Variable>& to) {
  for (const Variable& target : to) {
    // Names may repeat in namespaces of one file, where the order is the same in both builds.
    const auto is_namesake = [&](const Variable& each) {
      return !strcmp(each.name, target.name) && !strcmp(each.unit, target.unit);
    };
    auto earlier = std::count_if(to.data(), &target, is_namesake);
    for (const Variable& source : from) {
      if (is_namesake(source) && !earlier--) memcpy(target.address, source.address, target.size);
    }
  }
}

template <class Work>
void with_variables(Work in_lockstep_build) {
  copy_variables(variables(), lockstep_build().variables());
  in_lockstep_build();
  copy_variables(lockstep_build().variables(), variables());
}

struct History {
  uint64_t launches = 0;
  Races races;
  // The lockstep build is too slow to run such a block again.
  bool has_long_blocks = false;
  // Unset until the first launch.
  std::optional<Vectors> vectors;
};

History& history_of(const Launch& launch) {
  static std::map<std::tuple<const Kernel*, unsigned, unsigned, unsigned>, History> all;
  const dim3 shape = launch.config.block;
  return all[{&launch.kernel, shape.x, shape.y, shape.z}];
}

// Compiling calls Python, and a thread that holds its lock may be waiting for ours.
void find_vectors(Launch& launch) {
  std::unique_lock<std::mutex> lock(tables_mutex);
  History& history = history_of(launch);
  if (history.vectors) return;
  lock.unlock();
  const Vectors compiled = vectors::compiled(launch);
  lock.lock();
  history.vectors = history.vectors.value_or(compiled);
}

// The trial is undone, and serves to check the vectors too.
bool run_trial_for_vectors(Launch& launch) {
  bool is_whole;
  Journal expected;
  std::string output;
  launch.held_output = &output;
  with_variables([&] {
    is_whole = lockstep_build().trial(launch);
    if (launch.has_failed) return void(fwrite(output.data(), 1, output.size(), stdout));
    expected = launch.journal.snapshot();
    launch.journal.restore();
  });
  if (!launch.has_failed) {
    std::vector<Variable> of_both = lockstep_build().variables();
    of_both.insert(of_both.end(), variables().begin(), variables().end());
    const uint64_t blocks = launch.next_block.exchange(0);
    // GCC may have moved a load or a store that races, so such a kernel needs the comparison.
    const bool has_races = launch.races.breaks[kRising] || launch.races.breaks[kFalling];
    if (is_whole ? !vectors::agree(launch, blocks, expected, of_both) : has_races) launch.vectors = {};
  }
  launch.held_output = nullptr;
  return is_whole;
}

// A race may depend on the data, so the trials never quite stop: launches 1, 2, 4, 8 and so on get one.
void look_for_races(Launch& launch) {
  const std::lock_guard<std::mutex> lock(tables_mutex);
  History& history = history_of(launch);
  const uint64_t count = ++history.launches;
  launch.races = history.races, launch.vectors = *history.vectors;
  if (count & (count - 1) || history.has_long_blocks) return;
  bool is_whole;
  if (launch.vectors.kernel)
    is_whole = run_trial_for_vectors(launch);
  else
    with_variables([&] { is_whole = lockstep_build().trial(launch); });
  history.has_long_blocks = !is_whole && !launch.has_failed;
  launch.lost_vectors = history.vectors->kernel && !launch.vectors.kernel;
  history.races = launch.races, history.vectors = launch.vectors;
  // Or the next launch would go ahead untried.
  if (launch.has_failed) --history.launches;
}

void run_untried_blocks(Launch& launch) {
  if (launch.vectors.kernel) {
    launch.is_in_vectors = true;
    run_blocks(launch, vectors::run_block);
  } else if (launch.races.need_lockstep()) {
    launch.warn(launch.kernel.line,
                "has threads that share memory with no barrier between them, and count on a GPU moving "
                "them together; it runs in lockstep here, which is slow");
    with_variables([&] { lockstep_build().run(launch); });
  } else {
    run_blocks(launch, launch.kernel.run);
  }
}

void run_grid(const Kernel& kernel, const Config& config, const void* closure) {
  Launch launch{kernel, config, closure, python::team()};
  traps::install();
  find_vectors(launch);
  look_for_races(launch);
  if (launch.lost_vectors)
    python::call("explain_fibers", "yy", launch.describe(kernel.line, "").c_str(),
                 "its vectors could not be shown to agree with lockstep");
  if (!launch.has_failed) run_untried_blocks(launch);
  traps::report(launch);
  for (const std::string& warning : launch.warnings) python::warn(warning);
  if (launch.has_failed) throw std::runtime_error(launch.error);
}

bool is_valid(const Config& config) {
  const dim3 grid = config.grid, block = config.block;
  const double threads = double(block.x) * block.y * block.z;
  return threads && threads <= kMaxThreads && block.z <= 64 && config.shared_bytes <= kDynamicSharedBytes && grid.x &&
         grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535;
}

std::map<const void*, Unpacker>& unpackers() {
  static std::map<const void*, Unpacker> all;
  return all;
}

}  // namespace

void on_undefined(Line line, const char* what) {
  if (Block::running) fail_as_undefined(line, what);
}

Configure::Configure(dim3 grid, dim3 block, size_t shared_bytes, Line line)
    : config_{grid, block, shared_bytes}, line_(line), outer_(innermost_configure) {
  if (Block::running) unsupported("a launch from a kernel (dynamic parallelism)", line);
  innermost_configure = this;
}

Configure::~Configure() noexcept(false) {
  innermost_configure = outer_;
  if (is_taken_ || std::uncaught_exceptions()) return;
  throw std::runtime_error(place(line_) +
                           "devshim did not find the definition of the CUDA kernel that is launched "
                           "here; it needs `__global__` and the body's braces in one file or one macro");
}

Config Configure::take(const Kernel& kernel) {
  if (!innermost_configure || std::exchange(innermost_configure->is_taken_, true)) {
    throw std::runtime_error(place(kernel.line) + "the CUDA kernel " + kernel.name + " was called without <<<...>>>");
  }
  return innermost_configure->config_;
}

void enqueue(const Kernel& kernel, const void* closure, size_t closure_size) {
  const Config config = Configure::take(kernel);
  // As with CUDA, nothing runs, and only a program that asks learns of it.
  if (!is_valid(config)) return void(last_error = cudaErrorInvalidConfiguration);
  if (!python::is_capturing()) return run_grid(kernel, config, closure);
  // CUDA too copies a kernel's arguments as bytes.
  struct alignas(128) Chunk {
    char bytes[128];
  };
  std::vector<Chunk> copy(closure_size / sizeof(Chunk) + 1);
  memcpy(copy.data(), closure, closure_size);
  python::record([&kernel, config, copy] { run_grid(kernel, config, copy.data()); });
}

void enqueue(std::function<void()> work) { python::is_capturing() ? python::record(std::move(work)) : work(); }

void add_unpacker(const void* kernel, Unpacker unpacker) {
  const std::lock_guard<std::mutex> lock(tables_mutex);
  unpackers()[kernel] = unpacker;
}

Unpacker unpacker_of(const void* kernel, Line line) {
  const std::lock_guard<std::mutex> lock(tables_mutex);
  if (const auto found = unpackers().find(kernel); found != unpackers().end()) return found->second;
  throw std::runtime_error(place(line) +
                           "cudaLaunchKernel got a kernel whose parameters devshim does not know; "
                           "it needs the cast to void* to be made on the kernel's own name");
}

}  // namespace devshim
