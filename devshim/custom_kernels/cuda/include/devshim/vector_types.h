// float4 and its kin, with CUDA's sizes and alignments.
#pragma once

#include "kernel.h"

#define DEVSHIM_VECTORS_BUT_3(name, T)                                          \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                         \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

#define DEVSHIM_VECTORS(name, T) \
  struct name##3 { T x, y, z; }; \
  DEVSHIM_VECTORS_BUT_3(name, T)

DEVSHIM_VECTORS(char, signed char)
DEVSHIM_VECTORS(uchar, unsigned char)
DEVSHIM_VECTORS(short, short)
DEVSHIM_VECTORS(ushort, unsigned short)
DEVSHIM_VECTORS(int, int)
DEVSHIM_VECTORS_BUT_3(uint, unsigned)
DEVSHIM_VECTORS(long, long)
DEVSHIM_VECTORS(ulong, unsigned long)
DEVSHIM_VECTORS(longlong, long long)
DEVSHIM_VECTORS(ulonglong, unsigned long long)
DEVSHIM_VECTORS(float, float)
DEVSHIM_VECTORS(double, double)

namespace devshim {

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

// As a parameter's type, it takes no part in deduction.
template <class T>
using Same = typename std::enable_if<true, T>::type;

}  // namespace devshim
