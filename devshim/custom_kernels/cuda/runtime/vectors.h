// Runs a kernel that devshim.custom_kernels.cuda.vectors has compiled, and checks it against the lockstep build.
#pragma once

#include <cmath>

#include "block.h"
#include "python.h"
#include "thread_locals.h"
#include "vector_kernel.h"

namespace devshim {

// What vectors/listing.py adds to the build for each kernel.
struct Listing {
  void (*run_thread)(const void*);
  const char* packed;
  size_t size;
  const unsigned long* symbols;
};
extern "C" __attribute__((weak, visibility("hidden"))) const Listing __start_devshim_listings[],
    __stop_devshim_listings[];

namespace vectors {

inline Vectors compiled(const Launch& launch) {
  for (const Listing* each = __start_devshim_listings; each != __stop_devshim_listings; ++each) {
    if (each->run_thread != launch.kernel.run_thread) continue;
    const dim3 shape = launch.config.block;
    const uint64_t address =
        python::call("vectorize", "yy#KIII", launch.describe(launch.kernel.line, "").c_str(), each->packed,
                     Py_ssize_t(each->size), (unsigned long long)each->symbols, shape.x, shape.y, shape.z);
    return {reinterpret_cast<const VectorKernel*>(address), each->symbols};
  }
  return {};
}

struct alignas(64) CacheLine {
  char bytes[64];
};
inline thread_local std::vector<CacheLine> scratch;

// What a fiber runs. The block needs one only so that an error can leave it.
inline void run_block(const void* closure) {
  const Vectors& vectors = Block::running->launch().vectors;
  if (const size_t lines = vectors.kernel->scratch_bytes / sizeof(CacheLine) + 1; lines > scratch.size())
    scratch.resize(lines);
  queue.next = queue.end;
  vectors.kernel->run({closure,
                       vectors.symbols,
                       thread_locals().start,
                       scratch.data(),
                       {blockIdx.x, blockIdx.y, blockIdx.z},
                       {blockDim.x, blockDim.y, blockDim.z},
                       {gridDim.x, gridDim.y, gridDim.z},
                       queue.watch});
}

inline __thread Journal* journal;

inline void watch(void* address, size_t size, bool is_atomic) {
  const Range own{uintptr_t(scratch.data()), scratch.size() * sizeof(CacheLine)};
  if (!thread_locals().has(address) && !own.has(address)) journal->save(static_cast<char*>(address), size, is_atomic);
}

// NaN if it is too short to be a float or a double.
inline double as_float(const char* bytes, size_t size) {
  return size == 4 ? *reinterpret_cast<const float*>(bytes) : size == 8 ? *reinterpret_cast<const double*>(bytes) : NAN;
}

// Whether memory holds what `snapshot` does. Each build has its own `variables`, so those cannot be compared.
inline bool is_present(const Journal& snapshot, const std::vector<Variable>& variables) {
  // What atomics add up depends on their order. Small integers pass for tiny floats, so they must be equal.
  double largest = 0;
  snapshot.for_each([&](const Journal::Span& span, const char* saved) {
    if (span.is_atomic && std::isnormal(float(as_float(saved, span.size))))
      largest = std::max(largest, std::abs(as_float(saved, span.size)));
  });
  bool is_same = true;
  snapshot.for_each([&](const Journal::Span& span, const char* saved) {
    if (!memcmp(span.address, saved, span.size)) return;
    const double ours = as_float(span.address, span.size), theirs = as_float(saved, span.size);
    const auto has_it = [&](const Variable& each) {
      return Range{uintptr_t(each.address), each.size}.has(span.address);
    };
    is_same &= (span.is_atomic && (span.size < 4 || std::abs(ours - theirs) < 1e-3 * largest)) ||
               std::any_of(variables.begin(), variables.end(), has_it);
  });
  return is_same;
}

// Runs the blocks that a trial ran, and undoes them. `expected` is what the trial left, before it too was undone.
inline bool agree(Launch& launch, uint64_t blocks, const Journal& expected, const std::vector<Variable>& variables) {
  Journal before;
  journal = &before, queue.watch = watch, queue.is_concurrent = false, launch.is_in_vectors = true;
  Block& block = Block::prepared(launch, run_block);
  for (uint64_t index = 0; index < blocks && !launch.has_failed; ++index) block.run(index);
  queue.watch = nullptr, launch.is_in_vectors = false;
  const bool has_all_stores = !launch.has_failed.exchange(false) && is_present(expected, variables);
  const Journal found = before.snapshot();
  before.restore();
  expected.restore();
  const bool has_no_others = is_present(found, variables);
  launch.journal.restore();
  return has_all_stores && has_no_others;
}

}  // namespace vectors
}  // namespace devshim
