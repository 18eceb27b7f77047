// Integers that grow in even steps with threadIdx, as most addresses do. They are computed once for a block.
#pragma once

#include "arithmetic.h"

template <class T>
struct Affine {
  T base, x, y, z;
  // False if a thread's value wrapped around before it was widened. The steps then do not describe it.
  bool holds;

  Affine() = default;
  constexpr Affine(T base, T x = 0, T y = 0, T z = 0, bool holds = true) : base(base), x(x), y(y), z(z), holds(holds) {}

#define AFFINE_SUM(op)                                                                      \
  friend __attribute__((always_inline)) Affine operator op(Affine a, Affine b) {            \
    return {a.base op b.base, a.x op b.x, a.y op b.y, a.z op b.z, bool(a.holds & b.holds)}; \
  }
  AFFINE_SUM(+)
  AFFINE_SUM(-)
  friend __attribute__((always_inline)) Affine operator*(Affine a, T b) {
    return {a.base * b, a.x * b, a.y * b, a.z * b, a.holds};
  }
  friend __attribute__((always_inline)) Affine operator*(T a, Affine b) { return b * a; }
};

INLINE Affine<u32> affine_index(int axis) { return {0, axis == 0, axis == 1, axis == 2}; }

template <class T>
INLINE Affine<T> shl(Affine<T> a, u32 count) {
  return a * shl(T(1), count);
}
INLINE Affine<u32> low(Affine<u64> a) { return {low(a.base), low(a.x), low(a.y), low(a.z), a.holds}; }

// `lowest` is that of the 32-bit type.
INLINE Affine<u64> widened(Affine<u32> a, long base, long lowest) {
  const long x = long(int(a.x)) * (kSizeX - 1), y = long(int(a.y)) * (kSizeY - 1), z = long(int(a.z)) * (kSizeZ - 1);
  const long least = base + (x < 0 ? x : 0) + (y < 0 ? y : 0) + (z < 0 ? z : 0);
  const long most = base + (x > 0 ? x : 0) + (y > 0 ? y : 0) + (z > 0 ? z : 0);
  return {u64(base), sext(a.x), sext(a.y), sext(a.z), bool(a.holds & (least >= lowest) & (most <= lowest + ~0u))};
}
INLINE Affine<u64> zext(Affine<u32> a) { return widened(a, zext(a.base), 0); }
INLINE Affine<u64> sext(Affine<u32> a) { return widened(a, sext(a.base), ~__INT_MAX__); }

// A field of threadIdx, for a thread's rank in the block or for a vector of ranks.
template <class T>
INLINE T index_of(int axis, T rank) {
  if (kSizeY * kSizeZ == 1) return axis ? T{} : rank;
  return axis == 0     ? rank % kSizeX
         : axis == 2   ? rank / (kSizeX * kSizeY)
         : kSizeZ == 1 ? rank / kSizeX
                       : rank / kSizeX % kSizeY;
}
INLINE U32 thread_index(int axis, u32 vector) { return index_of(axis, 8 * vector + kIota); }

template <class T>
INLINE T at_first_lane(Affine<T> a, u32 vector) {
  const u64 rank = 8 * u64(vector);
  return a.base + a.x * T(index_of(0, rank)) + a.y * T(index_of(1, rank)) + a.z * T(index_of(2, rank));
}
INLINE U32 spread(Affine<u32> a, u32 vector) { return at_first_lane(a, vector) + a.x * kIota; }
INLINE U64 spread(Affine<u64> a, u32 vector) { return splat(at_first_lane(a, vector)) + splat(a.x) * zext(kIota); }
