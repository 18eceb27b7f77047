// What translated code calls, and what it shares with the runtime.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <typeinfo>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

#pragma GCC visibility push(hidden)

// A block runs on one OS thread from start to end, so whatever belongs to it is thread-local. With this model, one call
// finds all such variables.
#define DEVSHIM_PER_BLOCK __thread __attribute__((tls_model("local-dynamic")))
extern DEVSHIM_PER_BLOCK uint3 threadIdx, blockIdx;
extern DEVSHIM_PER_BLOCK dim3 blockDim, gridDim;
extern "C" DEVSHIM_PER_BLOCK char devshim_dynamic_shared[];

namespace devshim {

struct Config {
  dim3 grid, block;
  size_t shared_bytes;
};

struct Kernel;

// Where the user's code called us. As a default argument, it is that of the call.
struct Line {
  const char* file;
  int number;
  Line(const char* file = __builtin_FILE(), int number = __builtin_LINE()) : file(file), number(number) {}
};

// `kernel<<<g, b>>>(x)` becomes `(Configure(g, b), kernel(x))`, and the kernel takes the configuration.
class Configure {
 public:
  Configure(dim3 grid, dim3 block, size_t shared_bytes = 0, Line line = {});
  template <class Stream>
  Configure(dim3 grid, dim3 block, size_t shared_bytes, const Stream&, Line line = {})
      : Configure(grid, block, shared_bytes, line) {}
  ~Configure() noexcept(false);
  static Config take(const Kernel& kernel);

 private:
  Config config_;
  Line line_;
  Configure* outer_;
  bool is_taken_ = false;
};

struct Kernel {
  const char* name;
  Line line;
  // These two find the same kernel in the lockstep build. The unit stands for the .cu file.
  const char* type_name;
  const char* unit;
  void (*run)(const void* closure);
  // This finds its listing, if it has one.
  void (*run_thread)(const void* closure);
};

// The threads of the block that have yet to start.
struct Queue {
  const uint3 *next, *end;
  // Other blocks run at the same time, so atomics have to be real.
  bool is_concurrent;
  // Set when memory changes. Threads that spin while nothing does are deadlocked.
  bool has_progressed;
  // While vectors are checked, it is told of each store.
  void (*watch)(void* address, size_t size, bool is_atomic);
};
extern DEVSHIM_PER_BLOCK Queue queue;

// These do the work now, or record it while a CUDA graph is captured.
void enqueue(const Kernel& kernel, const void* closure, size_t closure_size);
void enqueue(std::function<void()> work);

// These suspend the calling thread.
struct Votes {
  unsigned yes, all;
};
Votes barrier(bool vote = false);
uint64_t shuffle(unsigned mask, uint64_t value, unsigned source_lane);
struct Ballot {
  unsigned matching, present;
};
// The lanes that gave `wanted`.
Ballot ballot(unsigned mask, uint64_t value, uint64_t wanted);
unsigned active_lanes(int line);
// A sign that the thread waits for another. After some, the others get their turn.
void spin();

// Ends the launch with an error.
[[noreturn]] void fail(const char* what, Line line = {});
[[noreturn]] void unsupported(const char* feature, Line line = {});

inline unsigned thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
inline unsigned lane() { return thread_rank() % 32; }

template <class Reference>
Reference dynamic_shared() {
  return reinterpret_cast<Reference>(devshim_dynamic_shared);
}

#if defined(DEVSHIM_LOCKSTEP)
// GCC does not report a struct that a call takes from memory or returns into it, so no call may be left.
#define DEVSHIM_THREAD __attribute__((flatten))
#define DEVSHIM_ATOMIC_STEP
#elif defined(DEVSHIM_VECTORS)
// Vectors are compiled from GCC's listing of this one function, and call each atomic by its address.
#define DEVSHIM_THREAD __attribute__((flatten, noipa))
#define DEVSHIM_ATOMIC_STEP __attribute__((noipa))
#else
#define DEVSHIM_THREAD
#define DEVSHIM_ATOMIC_STEP
#endif

template <class Body>
DEVSHIM_THREAD void run_thread(const void* closure) {
#ifdef DEVSHIM_VECTORS
  // GCC names zero as a constant in memory, and drops that later. This makes the listing say which one it is.
  __asm__ __volatile__("" : : "x"(0.f), "x"(0.));
#endif
  Body (*static_cast<const Body*>(closure))();
}

#ifdef DEVSHIM_LOCKSTEP

bool add_kernel(const char* type_name, const char* unit, void (*run)(const void*));

template <class Tag, class Body>
inline const bool is_added = add_kernel(typeid(Tag).name(), DEVSHIM_UNIT, run_thread<Body>);

template <class Tag, class Body>
void launch(const char*, Line, const Body&) {
  (void)&is_added<Tag, Body>;
}

// Only the fast build registers operators.
#define DEVSHIM_LIBRARY(macro, library, ...) \
  static inline void DEVSHIM_JOIN(devshim_, __COUNTER__)(torch::Library & library)

#else

// If a thread waits, the runtime calls this again on another stack. A kernel that never does is a plain loop.
template <class Body>
void run_threads(const void* closure) {
  const Body body = *static_cast<const Body*>(closure);
  while (queue.next != queue.end) {
    threadIdx = *queue.next++;
    run_thread<Body>(&body);
  }
}

// A kernel's body becomes a lambda that holds its arguments. `Tag` is a type of that kernel's own.
template <class Tag, class Body>
void launch(const char* name, Line line, const Body& body) {
  static const Kernel kernel{name, line, typeid(Tag).name(), DEVSHIM_UNIT, run_threads<Body>, run_thread<Body>};
  enqueue(kernel, &body, sizeof(body));
}

#define DEVSHIM_LIBRARY(macro, library, ...) macro(__VA_ARGS__, library)

#endif

// Each build has its own copy of a `__device__` or `__constant__` variable. The runtime keeps the two equal.
struct DeviceVariable {
  DeviceVariable(const char* name, const char* unit, const volatile void* address, size_t size);
};

}  // namespace devshim

#pragma GCC visibility pop

#define DEVSHIM_PASTE(a, b) a##b
#define DEVSHIM_JOIN(a, b) DEVSHIM_PASTE(a, b)
#define DEVSHIM_VARIABLE(name) \
  static const ::devshim::DeviceVariable DEVSHIM_JOIN(devshim_, __COUNTER__)(#name, DEVSHIM_UNIT, &name, sizeof(name));
