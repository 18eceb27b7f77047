// The runtime of an extension's lockstep build.
//
// Taking turns is fast, but published kernels have races that only a GPU's lockstep hides. So each .cu file is compiled
// a second time with ThreadSanitizer's instrumentation, which reports every load and store to the functions in
// instrumentation.h. Before each, a thread waits for those that are further behind. That serves to try a kernel for
// races, and to run one that has them.
#include <stdexcept>

#include "devshim/runtime_api.h"
#include "thread_locals.h"
#include "trial.h"

namespace devshim {

// What is kept for each of the block's threads.
struct Watched {
  Position position;
  char* stack;
  // A store is reported before it happens, and its effect is seen at the next report.
  Access store;
  std::vector<char> before_store;

  bool has_on_stack(const void* address) const { return uintptr_t(address) - uintptr_t(stack) < kStackBytes; }
};

// The thread whose own code is running. It is null in the runtime, which must not watch itself.
__thread Watched* watched;
__thread Trial* trial;
__thread Range shared_memory;

// GCC reports both ends of a struct's copy before it makes it, so an unchanged value may yet change.
inline void finish_store(Watched& thread, bool may_yet_happen) {
  const Access& store = thread.store;
  if (!trial || !store.size) return;
  if (may_yet_happen && !memcmp(store.address, thread.before_store.data(), store.size)) return;
  trial->wrote(store, thread.before_store.data());
  thread.store.size = 0;
}

struct InRuntime {
  Watched* const thread = std::exchange(watched, nullptr);
  InRuntime(bool is_load = false) {
    if (thread) finish_store(*thread, is_load);
  }
  ~InRuntime() { watched = thread; }
  void converge() const { Block::running->step(thread->position); }
};

}  // namespace devshim

#include "device.h"

namespace devshim {

// This build never runs host code, but links some of it.
__thread cudaError_t last_error;

namespace {

// How many loads and stores a trial watches. It has to get through a long loop, to what comes after it.
constexpr size_t kLongTrial = 3000000;
// After two blocks, more are tried only while they are short, as are those that have nothing to do.
constexpr size_t kShortTrial = 50000;

// After a trial, threads keep in step only if it found that they must.
bool keeps_step() { return trial || Block::running->launch().races.breaks[Block::running->order()]; }

// Vectors will run the block again. Without them it goes on, unwatched.
void cut_trial_short() {
  trial->accesses = kLongTrial + 1;
  trial = nullptr;
  if (Block::running->launch().vectors.kernel) Block::running->abandon();
}

template <class... Objects>
bool lies_in(const void* address, const Objects&... objects) {
  return ((uintptr_t(address) - uintptr_t(&objects) < sizeof(objects)) || ...);
}

enum Kind { kLoad, kStore, kVolatileLoad, kAtomicLoad, kAtomicStore };

void on_basic_block(const Frame* frame, uintptr_t instruction) {
  if (!watched || !keeps_step()) return;
  const InRuntime scope;
  scope.thread->position.move_to(frame, instruction, true);
}

void on_access(const Frame* frame, uintptr_t instruction, const volatile void* pointer, size_t size, Kind kind) {
  char* const address = (char*)pointer;
  if (!watched || !size || watched->has_on_stack(address)) return;
  const bool is_shared = shared_memory.has(address);
  if (is_shared && lies_in(address, threadIdx, blockIdx, blockDim, gridDim, queue)) return;
  const InRuntime scope(kind == kLoad);
  Watched& thread = *scope.thread;
  Block& block = *Block::running;
  if (kind == kVolatileLoad) block.spin();
  // A wait between the load and the store of an atomic would only make it try again.
  if (kind != kAtomicStore && keeps_step() && (trial || is_shared || block.launch().races.are_in_global_memory)) {
    thread.position.move_to(frame, instruction, false);
    scope.converge();
  }
  queue.has_progressed |= kind == kStore;
  if (trial && ++trial->accesses > kLongTrial) cut_trial_short();
  if (!trial) return;

  const Access access{address, size, instruction, is_shared, kind == kAtomicStore};
  trial->synchronizes |= !is_shared && kind >= kVolatileLoad;
  if (kind == kLoad || kind == kVolatileLoad) trial->read(access);
  if (kind != kStore && kind != kAtomicStore) return;
  if (!is_shared) trial->journal.save(address, size, access.is_atomic);
  // Atomics on global memory have no order on a GPU either.
  if (!is_shared && access.is_atomic) return;
  thread.store = access;
  thread.before_store.assign(address, address + size);
}

// What a fiber runs.
void run_threads(const void* closure) {
  static thread_local std::vector<Watched> all(kMaxThreads);
  char* const stack = Block::running->newest_stack();
  shared_memory = thread_locals();
  while (queue.next != queue.end) {
    threadIdx = *queue.next++;
    Watched& thread = all[thread_rank()];
    thread.position.reset(), thread.stack = stack, thread.store.size = 0;
    // All of the block's threads start before any goes on.
    Block::running->step(thread.position);
    watched = &thread;
    Block::running->launch().run_in_lockstep(closure);
    watched = nullptr;
    finish_store(thread, false);
  }
}

struct Compiled {
  const char* unit;
  void (*run)(const void*);
};

std::multimap<std::string, Compiled>& kernels() {
  static std::multimap<std::string, Compiled> all;
  return all;
}

// Static kernels in several files may share a name.
bool find_kernel(Launch& launch) {
  traps::install();
  const auto [first, end] = kernels().equal_range(launch.kernel.type_name);
  for (auto each = first; each != end; ++each) {
    if (each == first || !strcmp(each->second.unit, launch.kernel.unit)) launch.run_in_lockstep = each->second.run;
  }
  if (first == end) launch.warn(launch.kernel.line, "could not be checked for races");
  return first != end;
}

void try_block(Launch& launch, Trial& watcher, uint64_t index) {
  Block& block = Block::prepared(launch, run_threads);
  trial = &watcher, watcher.block = index + 1;
  ++launch.busy_workers;
  block.run(index);
  --launch.busy_workers;
  trial = nullptr;
}

// Whether the first blocks leave the same values if they run backwards.
bool is_same_backwards(Launch& launch, Trial& forwards) {
  const std::map<char*, char> expected = forwards.journal.changes();
  forwards.journal.restore();
  Trial backwards(launch.races);
  for (uint64_t index = forwards.block; index--;) try_block(launch, backwards, index);
  forwards.journal = std::move(backwards.journal);
  return forwards.journal.changes() == expected;
}

bool run_trial(Launch& launch) {
  if (!find_kernel(launch)) return false;
  Trial watcher(launch.races);
  while (launch.next_block < launch.blocks() && watcher.accesses < (watcher.block < 2 ? kLongTrial : kShortTrial)) {
    try_block(launch, watcher, launch.next_block++);
    if (launch.has_failed) return false;
  }
  const bool is_whole = watcher.accesses <= kLongTrial;
  if (!watcher.synchronizes) {
    launch.races.are_between_blocks |= watcher.is_read_before_written || watcher.foreign_reads;
    if (watcher.foreign_reads && !(is_whole && is_same_backwards(launch, watcher))) {
      launch.fail(launch.kernel.line,
                  "has a race between its blocks: one reads what another overwrites. A GPU starts them together, and "
                  "the CPU cannot; have the kernel write to a second tensor");
    }
  }
  traps::report(launch);
  launch.journal = std::move(watcher.journal);
  return is_whole;
}

void run(Launch& launch) {
  if (find_kernel(launch)) run_blocks(launch, run_threads);
  traps::report(launch);
}

}  // namespace

void on_undefined(Line line, const char* what) {
  if (!watched) return;
  const InRuntime scope;
  trial&& Block::running->launch().vectors.kernel ? cut_trial_short() : fail_as_undefined(line, what);
}

bool add_kernel(const char* type_name, const char* unit, void (*run)(const void*)) {
  kernels().emplace(type_name, Compiled{unit, run});
  return true;
}

Configure::Configure(dim3, dim3, size_t, Line line) {
  unsupported("a launch from a kernel (dynamic parallelism)", line);
}
Configure::~Configure() noexcept(false) {}
void enqueue(std::function<void()>) {}
void add_unpacker(const void*, Unpacker) {}
Unpacker unpacker_of(const void*, Line) { return nullptr; }

}  // namespace devshim

#include "instrumentation.h"

extern "C" __attribute__((visibility("default")))
const devshim::LockstepBuild devshim_lockstep_build = {devshim::run_trial, devshim::run, devshim::variables};
