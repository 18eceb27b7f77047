// Runs one block on one OS thread. Its threads take turns, a warp at a time, and get a fiber only if they wait.
#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <thread>

#include "fiber.h"
#include "launch.h"
#ifdef DEVSHIM_LOCKSTEP
#include "position.h"
#endif

namespace devshim {

class Block {
 public:
  // The block that this OS thread is running, or null.
  static inline DEVSHIM_PER_BLOCK Block* running = nullptr;

  // `threads` is what a new fiber runs: it takes threads from the queue until that is empty.
  static Block& prepared(Launch& launch, void (*threads)(const void*)) {
    static thread_local const std::unique_ptr<Block> block(new Block());
    block->prepare(launch, threads);
    return *block;
  }

  Launch& launch() const { return *launch_; }
  // These count the barriers, and one warp's exchanges. Accesses with different counts cannot race.
  uint64_t barriers() const { return barriers_; }
  unsigned exchanges(unsigned warp) const { return warps_[warp].exchanges; }
  Order order() const { return order_; }
  char* newest_stack() const { return newest_stack_; }

  void run(uint64_t index) {
    const dim3 grid = launch_->config.grid;
    blockIdx = {unsigned(index % grid.x), unsigned(index / grid.x % grid.y), unsigned(index / grid.x / grid.y)};
    running = this;
    ++serial_, ++barriers_;
    start_threads();
    while (waiting_ && !is_abandoned_) {
#ifdef DEVSHIM_LOCKSTEP
      if (!steps.is_empty()) {
        resume_step();
        continue;
      }
#endif
      spinning_ ? resume_spinners() : pass_barrier();
    }
    running = nullptr;
    mark_stuck(false);
    if (is_abandoned_) reset();
  }

  // The rest is called by a thread, on its fiber.

  Votes barrier(bool vote) {
    votes_.yes += vote, ++votes_.all;
    queue.has_progressed = true;
    wait(&Warp::at_barrier, own_rank());
    return last_votes_;
  }

  // The values of the lanes that took part. They hold until the thread next waits.
  struct Exchanged {
    uint64_t values[32];
    unsigned lanes;
  };
  const Exchanged& exchange(unsigned mask, uint64_t value) {
    const unsigned rank = own_rank();
    Warp& warp = warps_[rank / 32];
    warp.keys[rank % 32] = mask, warp.values[rank % 32] = value;
    wait(&Warp::exchanging, rank);
    return exchanged_;
  }

  unsigned active_lanes(int line) {
    const unsigned rank = own_rank();
    warps_[rank / 32].keys[rank % 32] = line;
    wait(&Warp::asking, rank);
    return exchanged_.lanes;
  }

  void spin() {
    const unsigned rank = own_rank();
    Thread& thread = threads_[rank];
    if (std::exchange(thread.spun_in, serial_) != serial_) thread.spins = 0;
    if (++thread.spins % kSpinsPerTurn) return;
    ++spinning_;
    wait(&Warp::spinning, rank);
  }

  [[noreturn]] void abandon() {
    is_abandoned_ = true;
    leave_fiber();
  }

#ifdef DEVSHIM_LOCKSTEP
  Steps steps;

  // Waits until every thread that is further behind in the program has caught up.
  void step(const Position& position) {
    const unsigned rank = own_rank();
    steps.add(position, rank);
    wait(&Warp::stepping, rank);
  }
#endif

 private:
  static constexpr unsigned kSpinsPerTurn = 256;
  static constexpr std::chrono::seconds kDeadlockTime{2};

  struct Thread {
    Context context;
    uint64_t spun_in;
    unsigned spins;
  };

  // Each of the first five is the set of lanes that wait for that reason.
  struct Warp {
    unsigned at_barrier, exchanging, asking, spinning, stepping;
    unsigned exchanges;
    // The mask of an exchange, or the line that asks for the active lanes.
    unsigned keys[32];
    uint64_t values[32];
  };

  void prepare(Launch& launch, void (*threads)(const void*)) {
    const dim3 shape = launch.config.block;
    const Order order = launch.races.safe_order();
    launch_ = &launch, run_threads_ = threads;
    gridDim = launch.config.grid;
    if (blockDim.x == shape.x && blockDim.y == shape.y && blockDim.z == shape.z && order_ == order && size_) return;
    blockDim = shape_ = shape, order_ = order, size_ = launch.threads();
    for (unsigned rank = 0; rank < size_; ++rank) {
      indices_[rank] = {rank % shape.x, rank / shape.x % shape.y, rank / shape.x / shape.y};
      turns_[turn_of(rank)] = indices_[rank];
    }
  }

  unsigned own_rank() const { return thread_index_->x + shape_.x * (thread_index_->y + shape_.y * thread_index_->z); }
  // It is its own inverse.
  unsigned turn_of(unsigned rank) const { return order_ == kRising ? rank : size_ - 1 - rank; }
  unsigned warp_count() const { return (size_ + 31) / 32; }
  unsigned warp_in_turn(unsigned turn) const { return order_ == kRising ? turn : warp_count() - 1 - turn; }

  void start_threads() {
    const uint3* const end = turns_ + size_;
    queue.next = turns_, queue.end = end;
    while (queue.next != end && !is_abandoned_) {
      start_fiber();
      const unsigned at = turn_of(queue.next - turns_ - 1) / 32;
      if (is_abandoned_ || !(warps_[at].exchanging | warps_[at].asking)) {
        queue.end = end;
        continue;
      }
      // This warp goes as far as it can before the next one starts.
      queue.end = turns_ + 1 + turn_of(order_ == kRising ? std::min(32 * at + 31, size_ - 1) : 32 * at);
      if (queue.next == queue.end) {
        settle(at);
        queue.end = end;
      }
    }
  }

  __attribute__((always_inline)) void start_fiber() {
    if (!(newest_stack_ = stacks_.take())) {
      launch_->fail(launch_->kernel.line, "ran out of memory for its threads' stacks");
      is_abandoned_ = true;
      return;
    }
    fresh_.begin_at(fiber_main, newest_stack_);
    switch_context(&scheduler_, &fresh_);
  }

  static void fiber_main() {
    Block& block = *running;
    char* const stack = block.newest_stack_;
    block.run_threads_(block.launch_->closure);
    queue.has_progressed = true;
    block.stacks_.give_back(stack);
    block.leave_fiber();
  }

  [[noreturn]] __attribute__((always_inline)) void leave_fiber() {
    switch_context(&finished_, &scheduler_);
    __builtin_unreachable();
  }

  __attribute__((always_inline)) void wait(unsigned Warp::* reason, unsigned rank) {
    warps_[rank / 32].*reason |= 1u << rank % 32;
    ++waiting_;
    switch_context(&threads_[rank].context, resuming_ ? next_to_resume() : &scheduler_);
  }

  // A lane that waits again hands over to the next itself, which halves the switches.
  __attribute__((always_inline)) void resume(unsigned warp, unsigned lanes) {
    resuming_warp_ = warp, resuming_ = lanes;
    while (resuming_ && !is_abandoned_) switch_context(&scheduler_, next_to_resume());
  }

  __attribute__((always_inline)) Context* next_to_resume() {
    const unsigned lane = order_ == kRising ? __builtin_ctz(resuming_) : 31 - __builtin_clz(resuming_);
    resuming_ &= ~(1u << lane);
    --waiting_;
    *thread_index_ = indices_[32 * resuming_warp_ + lane];
    return &threads_[32 * resuming_warp_ + lane].context;
  }

  __attribute__((always_inline)) void resume_all(unsigned Warp::* reason) {
    for (unsigned turn = 0; turn < warp_count(); ++turn) {
      const unsigned at = warp_in_turn(turn);
      resume(at, std::exchange(warps_[at].*reason, 0));
      if (warps_[at].exchanging | warps_[at].asking) settle(at);
    }
  }

  // Threads that have returned do not count.
  void pass_barrier() {
    last_votes_ = std::exchange(votes_, {});
    ++barriers_;
    resume_all(&Warp::at_barrier);
  }

  void resume_spinners() {
    spinning_ = 0;
    queue.has_progressed = false;
    resume_all(&Warp::spinning);
    mark_stuck(!queue.has_progressed);
    const auto now = std::chrono::steady_clock::now();
    if (!is_stuck_ || launch_->busy_workers) last_progress_ = now;
    if (now - last_progress_ > kDeadlockTime) {
      launch_->fail(launch_->kernel.line,
                    "is deadlocked: its threads wait for a change that none makes. A block cannot wait for a later "
                    "one here, since blocks take turns on the CPU");
    }
    is_abandoned_ |= launch_->has_failed;
    if (is_stuck_) std::this_thread::yield();
  }

  void mark_stuck(bool is_stuck) {
    if (is_stuck == is_stuck_) return;
    is_stuck_ = is_stuck;
    launch_->busy_workers += is_stuck ? -1 : 1;
    last_progress_ = std::chrono::steady_clock::now();
  }

  // Carries out a warp's exchanges, until each lane waits for something else or has returned.
  void settle(unsigned at) {
    Warp& warp = warps_[at];
    while (const unsigned lanes = is_abandoned_ ? 0 : next_exchange(warp)) {
      warp.exchanging &= ~lanes, warp.asking &= ~lanes, ++warp.exchanges;
      std::copy_n(warp.values, 32, exchanged_.values);
      exchanged_.lanes = lanes;
      resume(at, lanes);
    }
  }

  static unsigned next_exchange(const Warp& warp) {
    const unsigned coming = warp.spinning | warp.stepping;
    const unsigned live = coming | warp.at_barrier | warp.exchanging | warp.asking;
    const auto with_key = [&](unsigned key) {
      unsigned lanes = 0;
      for (unsigned lane = 0; lane < 32; ++lane) lanes |= unsigned(warp.keys[lane] == key) << lane;
      return lanes;
    };
    unsigned incomplete = 0;
    for (unsigned rest = warp.exchanging; rest;) {
      const unsigned mask = warp.keys[__builtin_ctz(rest)], group = warp.exchanging & with_key(mask);
      if (!(mask & live & ~group)) return group;
      if (!incomplete && !(mask & coming)) incomplete = group;
      rest &= ~group;
    }
    if (warp.asking) {
      unsigned line = ~0u;
      for (unsigned rest = warp.asking; rest; rest &= rest - 1) line = std::min(line, warp.keys[__builtin_ctz(rest)]);
      return warp.asking & with_key(line);
    }
    // The mask names lanes that will never come. That is common, and works on a GPU.
    return incomplete;
  }

#ifdef DEVSHIM_LOCKSTEP
  void resume_step() {
    const Steps::Group group = steps.take_first();
    for (unsigned at = 0; at < warp_count(); ++at) {
      warps_[at].stepping &= ~group[at];
      resume(at, group[at]);
      if (warps_[at].exchanging | warps_[at].asking) settle(at);
    }
  }
#endif

  void reset() {
    std::fill_n(warps_, warp_count(), Warp{});
    stacks_.give_back_all();
    votes_ = {}, waiting_ = spinning_ = resuming_ = 0, is_abandoned_ = false;
#ifdef DEVSHIM_LOCKSTEP
    steps = {};
#endif
  }

  Launch* launch_;
  void (*run_threads_)(const void*);
  Order order_;
  dim3 shape_;
  unsigned size_, waiting_, spinning_;
  unsigned resuming_warp_, resuming_;
  // Finding a thread-local variable's address takes a call.
  uint3* const thread_index_ = &threadIdx;
  bool is_abandoned_, is_stuck_;
  uint64_t serial_, barriers_;
  Votes votes_, last_votes_;
  Exchanged exchanged_;
  std::chrono::steady_clock::time_point last_progress_;
  Context scheduler_, fresh_, finished_;
  Stacks stacks_;
  char* newest_stack_;
  // The threads' indices, by rank and in the order of their turns.
  uint3 indices_[kMaxThreads], turns_[kMaxThreads];
  Warp warps_[kMaxThreads / 32];
  Thread threads_[kMaxThreads];
};

// Shares the launch's blocks among torch's threads. They are handed out in order, so a block may wait for an earlier
// one.
inline void run_blocks(Launch& launch, void (*threads)(const void*)) {
  struct Job {
    Launch& launch;
    void (*threads)(const void*);
    unsigned workers;
  } job{launch, threads,
        launch.races.are_between_blocks ? 1 : unsigned(std::min<uint64_t>(launch.team.size, launch.blocks()))};

  const auto work = [](void* data) {
    const Job& job = *static_cast<Job*>(data);
    Launch& launch = job.launch;
    Block& block = Block::prepared(launch, job.threads);
    const uint64_t blocks = launch.blocks(), batch = blocks / (32 * job.workers) + 1;
    queue.is_concurrent = job.workers > 1;
    ++launch.busy_workers;
    for (uint64_t first; (first = launch.next_block.fetch_add(batch)) < blocks;) {
      for (uint64_t index = first; index < std::min(first + batch, blocks) && !launch.has_failed; ++index)
        block.run(index);
    }
    --launch.busy_workers;
  };
  // The whole team is asked for, since OpenMP ends the threads that a smaller one leaves over.
  job.workers > 1 ? launch.team.run(work, &job, launch.team.size, 0) : work(&job);
}

}  // namespace devshim
