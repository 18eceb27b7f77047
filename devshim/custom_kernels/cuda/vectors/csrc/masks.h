// Which of a block's threads are at an instruction, and the operations among them.
#pragma once

#include "arithmetic.h"

// Whole warps.
constexpr u32 kVectors = (kSizeX * kSizeY * kSizeZ + 31) / 32 * 4, kWords = (kVectors + 7) / 8;

// A value for every thread. The spare vectors keep arrays from competing for the same sets of the cache.
template <class T>
using Array = Wide<T>[kVectors + kVectors / 16];

// A bit for each thread.
union Threads {
  u64 words[kWords];
  u32 of_warp[2 * kWords];
  unsigned char of_vector[8 * kWords];
};

// Inlining these for a large block would multiply the time to compile.
#define MASK_FUNCTION static inline __attribute__((noinline))

INLINE void set_first(Threads& threads, u32 count) {
  for (u32 at = 0; at < kWords; ++at) threads.words[at] = count > 64 * at ? ~shl(~u64(0), count - 64 * at) : 0;
}

struct Mask {
  Threads threads;
  // The vectors outside this range have no active thread.
  u32 first, end;
};

// The threads that have come to a block.
struct Waiting {
  Threads threads;
  bool any = false;
};

// Adds those whose bit in `taken` differs from `flip`'s. The result is whether there were any.
MASK_FUNCTION bool send(Waiting& to, const Mask& from, const Threads& taken, u64 flip) {
  const u64 kept = -u64(to.any);
  u64 all = 0;
  for (u32 at = 0; at < kWords; ++at) {
    const u64 sent = from.threads.words[at] & (taken.words[at] ^ flip);
    to.threads.words[at] = (to.threads.words[at] & kept) | sent;
    all |= sent;
  }
  to.any |= all != 0;
  return all;
}
INLINE bool send(Waiting& to, const Mask& from) { return send(to, from, from.threads, 0); }

MASK_FUNCTION void start(Mask& mask, Waiting& waiting) {
  mask.threads = waiting.threads, waiting.any = false;
  u32 low = 0, high = kWords - 1;
  while (low < kWords - 1 && !mask.threads.words[low]) ++low;
  while (high && !mask.threads.words[high]) --high;
  mask.first = 8 * low + __builtin_ctzl(mask.threads.words[low]) / 8;
  mask.end = 8 * high + 8 - __builtin_clzl(mask.threads.words[high]) / 8;
}

// The first operand of each of these is an array that all of the mask's threads have written.

// CUDA leaves an absent lane's value undefined. Sums over a short warp count on the zero that GPUs give.
INLINE U32 shuffle(const Array<u32>& values, U32 source, const Mask& mask, u32 vector) {
  const U32* const warp = values + (vector & ~3);
  const U32 found =
      select(source << 27, __builtin_shuffle(warp[2], warp[3], source), __builtin_shuffle(warp[0], warp[1], source));
  return found & -(shr(splat(mask.threads.of_warp[vector / 4]), source & 31) & 1);
}

INLINE U32 ballot(const Array<u32>& votes, const Mask& mask, u32 vector) {
  const U32* const warp = votes + (vector & ~3);
  const u32 all = bits_of(warp[0]) | bits_of(warp[1]) << 8 | bits_of(warp[2]) << 16 | bits_of(warp[3]) << 24;
  return splat(all & mask.threads.of_warp[vector / 4]);
}

INLINE U32 match(const Array<u64>& values, U64 wanted, const Mask& mask, u32 vector) {
  U32 found{};
  for (u32 at = 0; at < 32; ++at) found |= eq(splat(lane(values[(vector & ~3) + at / 8], at % 8)), wanted) & 1u << at;
  return found & mask.threads.of_warp[vector / 4];
}

INLINE u32 count(const Array<u32>& votes, const Mask& mask) {
  u32 sum = 0;
  for (u32 at = mask.first; at < mask.end; ++at) sum += popcount(bits_of(votes[at]) & mask.threads.of_vector[at]);
  return sum;
}

template <class Floats>
INLINE auto total(const Floats* values, const Mask& mask) {
  Floats sums{};
  for (u32 at = mask.first; at < mask.end; ++at)
    sums = sums + select(lanes_of(mask.threads.of_vector[at]), values[at], Floats{});
  const auto of_pair = [&](u32 at) { return lane(sums, at) + lane(sums, at + 4); };
  return (of_pair(0) + of_pair(1)) + (of_pair(2) + of_pair(3));
}
