// Barriers, and operations among the 32 lanes of a warp.
#pragma once

#include "intrinsics.h"

constexpr int warpSize = 32;

inline void __syncthreads() { devshim::barrier(); }
inline int __syncthreads_count(int vote) { return devshim::barrier(vote).yes; }
inline int __syncthreads_or(int vote) { return devshim::barrier(vote).yes != 0; }
inline int __syncthreads_and(int vote) {
  const devshim::Votes votes = devshim::barrier(vote);
  return votes.yes == votes.all;
}

namespace devshim {

constexpr unsigned kAllLanes = ~0u;

template <class T>
T from_lane(unsigned mask, T value, unsigned source) {
  uint64_t words[(sizeof(T) + 7) / 8] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (uint64_t& word : words) word = shuffle(mask, word, source);
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}

// Combines the values of the lanes in `lanes`, lowest first.
template <class T, class Op>
T reduce_lanes(unsigned lanes, T value, Op op) {
  unsigned rest = ballot(lanes, 0, 0).present;
  T total = from_lane(lanes, value, __builtin_ctz(rest));
  while (rest &= rest - 1) total = op(total, from_lane(lanes, value, __builtin_ctz(rest)));
  return total;
}

}  // namespace devshim

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return devshim::from_lane(mask, value, (devshim::lane() & -width) + (source & (width - 1)));
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = devshim::lane();
  return devshim::from_lane(mask, value, (lane & (width - 1)) < (delta & 31) ? lane : lane - (delta & 31));
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = devshim::lane();
  return devshim::from_lane(mask, value,
                            (lane & (width - 1)) + (delta & 31) < unsigned(width) ? lane + (delta & 31) : lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = 32) {
  const unsigned lane = devshim::lane(), source = lane ^ (flipped & 31);
  // A lane may read from an earlier group of `width`, but not from a later one.
  return devshim::from_lane(mask, value, source > (lane | (width - 1)) ? lane : source);
}

inline unsigned __activemask(int line = __builtin_LINE()) { return devshim::active_lanes(line); }
inline void __syncwarp(unsigned mask = devshim::kAllLanes) { devshim::shuffle(mask, 0, 0); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return devshim::ballot(mask, vote != 0, 1).matching; }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  uint64_t word = 0;
  __builtin_memcpy(&word, &value, sizeof(T));
  return devshim::ballot(mask, word, word).matching;
}
template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* are_equal) {
  *are_equal = __match_any_sync(mask, value) == __ballot_sync(mask, true);
  return *are_equal ? mask : 0;
}

#define DEVSHIM_WARP_REDUCTION(name, formula)                                    \
  template <class T>                                                             \
  T __reduce_##name##_sync(unsigned mask, T value) {                             \
    return devshim::reduce_lanes(mask, value, [](T a, T b) { return formula; }); \
  }
DEVSHIM_WARP_REDUCTION(add, a + b)
DEVSHIM_WARP_REDUCTION(min, min(a, b))
DEVSHIM_WARP_REDUCTION(max, max(a, b))
DEVSHIM_WARP_REDUCTION(and, a& b)
DEVSHIM_WARP_REDUCTION(or, a | b)
DEVSHIM_WARP_REDUCTION(xor, a ^ b)

// The spellings from before CUDA 9, in which whichever lanes are there take part.
#define __shfl(...) __shfl_sync(__activemask(), __VA_ARGS__)
#define __shfl_up(...) __shfl_up_sync(__activemask(), __VA_ARGS__)
#define __shfl_down(...) __shfl_down_sync(__activemask(), __VA_ARGS__)
#define __shfl_xor(...) __shfl_xor_sync(__activemask(), __VA_ARGS__)
#define __ballot(vote) __ballot_sync(__activemask(), vote)
