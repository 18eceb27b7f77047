// CUB, whose own code has no form for the host: its utilities here, and its algorithms in the two files below.
#pragma once

#include "cuda.h"

#define CUB_VERSION 200302
#define CUB_WARP_THREADS(architecture) 32
#define CUB_PTX_WARP_THREADS 32
#define CUB_MIN(a, b) ((b) < (a) ? (b) : (a))
#define CUB_MAX(a, b) ((b) > (a) ? (b) : (a))

namespace cub {

struct NullType {};

template <class K, class V>
struct KeyValuePair {
  K key;
  V value;
  KeyValuePair() = default;
  KeyValuePair(const K& key, const V& value) : key(key), value(value) {}
};

struct Sum {
  template <class A, class B>
  auto operator()(const A& a, const B& b) const {
    return a + b;
  }
};
struct Max {
  template <class T>
  T operator()(const T& a, const T& b) const {
    return CUB_MAX(a, b);
  }
};
struct Min {
  template <class T>
  T operator()(const T& a, const T& b) const {
    return CUB_MIN(a, b);
  }
};
struct ArgMax {
  template <class T>
  T operator()(const T& a, const T& b) const {
    return b.value > a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};
struct ArgMin {
  template <class T>
  T operator()(const T& a, const T& b) const {
    return b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};

// Room for a T that is never constructed, as shared memory needs.
template <class T>
struct Uninitialized {
  alignas(T) char bytes[sizeof(T)];
  T& Alias() { return reinterpret_cast<T&>(*this); }
};

// Rounded up.
template <int N>
struct Log2 {
  static constexpr int VALUE = N <= 1 ? 0 : 32 - __builtin_clz((N - 1) | 1);
};

inline unsigned LaneId() { return devshim::lane(); }
inline int RowMajorTid(int, int, int) { return devshim::thread_rank(); }
inline void CTA_SYNC() { __syncthreads(); }
inline void WARP_SYNC(unsigned mask) { __syncwarp(mask); }

template <int Width>
unsigned WarpMask(unsigned warp) {
  return ~0u >> (32 - Width) << (Width < 32 && !(Width & (Width - 1)) ? warp * Width : 0);
}
template <int Width, class T>
T ShuffleIndex(T value, int source, unsigned mask) {
  return __shfl_sync(mask, value, source, Width);
}
template <int Width, class T>
T ShuffleDown(T value, int delta, int last, unsigned mask) {
  return devshim::from_lane(mask, value, LaneId() + (int(LaneId() % Width) + delta > last ? 0 : delta));
}
template <int Width, class T>
T ShuffleUp(T value, int delta, int first, unsigned mask) {
  return devshim::from_lane(mask, value, LaneId() - (int(LaneId() % Width) - delta < first ? 0 : delta));
}

}  // namespace cub

#include "cub_block.h"
#include "cub_device.h"
