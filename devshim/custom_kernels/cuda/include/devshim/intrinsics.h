// The functions that CUDA adds to C's. The approximate ones, such as __expf, are exact here.
#pragma once

#include <math.h>
#include <string.h>
#include <time.h>

#include <limits>
#include <type_traits>

#include "vector_types.h"

namespace devshim {

// A GPU's conversions saturate. NaN gives zero, or the top bit alone if either type has 64 bits.
template <class Integer, class From>
Integer saturated(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (value != value) return sizeof(Integer) < 8 && sizeof(From) < 8 ? 0 : Integer(1) << (8 * sizeof(Integer) - 1);
  return value <= double(Limits::min())   ? Limits::min()
         : value >= double(Limits::max()) ? Limits::max()
                                          : Integer(value);
}

}  // namespace devshim

// libm's are calls, which cost more than the rest of a typical loop.
#define DEVSHIM_INLINE_LIBM extern "C" inline __attribute__((gnu_inline, always_inline))
DEVSHIM_INLINE_LIBM float fminf(float a, float b) noexcept { return b != b || a < b ? a : b; }
DEVSHIM_INLINE_LIBM float fmaxf(float a, float b) noexcept { return b != b || a > b ? a : b; }

#define DEVSHIM_MIN_MAX(Result, A, B)                                                \
  constexpr Result min(A a, B b) { return b != b || (Result)a < (Result)b ? a : b; } \
  constexpr Result max(A a, B b) { return b != b || (Result)a > (Result)b ? a : b; }
#define DEVSHIM_MIN_MAX_OF(Narrow, Wide)  \
  DEVSHIM_MIN_MAX(Narrow, Narrow, Narrow) \
  DEVSHIM_MIN_MAX(Wide, Wide, Wide)       \
  DEVSHIM_MIN_MAX(Wide, Narrow, Wide)     \
  DEVSHIM_MIN_MAX(Wide, Wide, Narrow)
DEVSHIM_MIN_MAX_OF(int, unsigned)
DEVSHIM_MIN_MAX_OF(long, unsigned long)
DEVSHIM_MIN_MAX_OF(long long, unsigned long long)
DEVSHIM_MIN_MAX_OF(float, double)
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rcbrtf(float x) { return 1 / cbrtf(x); }
inline double rcbrt(double x) { return 1 / cbrt(x); }
inline double normcdf(double x) { return 0.5 * erfc(-x * M_SQRT1_2); }
inline float normcdff(float x) { return normcdf(x); }
inline double norm3d(double x, double y, double z) { return sqrt(x * x + y * y + z * z); }
inline float norm3df(float x, float y, float z) { return norm3d(x, y, z); }
inline float rnorm3df(float x, float y, float z) { return 1 / norm3d(x, y, z); }
inline float norm4df(float x, float y, float z, float w) { return hypot(norm3d(x, y, z), double(w)); }
inline float rnorm4df(float x, float y, float z, float w) { return 1 / norm4df(x, y, z, w); }
inline float rhypotf(float x, float y) { return 1 / hypotf(x, y); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }
inline float fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

// Macros, since the C library declares some of these names for itself.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define __fdividef fdividef
#define __fmaf_rn fmaf
#define __fma_rn fma
#define __frsqrt_rn rsqrtf

#define DEVSHIM_ROUNDED_TO_NEAREST(f, T)             \
  inline T __##f##add_rn(T a, T b) { return a + b; } \
  inline T __##f##sub_rn(T a, T b) { return a - b; } \
  inline T __##f##mul_rn(T a, T b) { return a * b; } \
  inline T __##f##div_rn(T a, T b) { return a / b; } \
  inline T __##f##rcp_rn(T x) { return 1 / x; }      \
  inline T __##f##sqrt_rn(T x) { return sqrt(x); }
DEVSHIM_ROUNDED_TO_NEAREST(f, float)
DEVSHIM_ROUNDED_TO_NEAREST(d, double)

#define DEVSHIM_TO_INTEGER(from, Float, to, Integer)                                                            \
  inline Integer __##from##2##to##_rn(Float x) { return devshim::saturated<Integer, Float>(rint(double(x))); }  \
  inline Integer __##from##2##to##_rz(Float x) { return devshim::saturated<Integer, Float>(double(x)); }        \
  inline Integer __##from##2##to##_ru(Float x) { return devshim::saturated<Integer, Float>(ceil(double(x))); }  \
  inline Integer __##from##2##to##_rd(Float x) { return devshim::saturated<Integer, Float>(floor(double(x))); } \
  inline Float __##to##2##from##_rn(Integer x) { return Float(x); }
#define DEVSHIM_TO_INTEGERS(from, Float)          \
  DEVSHIM_TO_INTEGER(from, Float, int, int)       \
  DEVSHIM_TO_INTEGER(from, Float, uint, unsigned) \
  DEVSHIM_TO_INTEGER(from, Float, ll, long long)  \
  DEVSHIM_TO_INTEGER(from, Float, ull, unsigned long long)
DEVSHIM_TO_INTEGERS(float, float)
DEVSHIM_TO_INTEGERS(double, double)
inline float __double2float_rn(double x) { return x; }

inline int __float_as_int(float x) { return devshim::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return devshim::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return devshim::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return devshim::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return devshim::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return devshim::bit_cast<double>(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return int(__double_as_longlong(x)); }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(uint64_t(high) << 32 | unsigned(low)); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }
inline int __mul24(int a, int b) { return unsigned(int(unsigned(a) << 8) >> 8) * unsigned(int(unsigned(b) << 8) >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) << (by & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) >> (by & 31);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int at = 0; at < 4; ++at)
    result |= unsigned(uint8_t((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * at & 7))) << 8 * at;
  return result;
}
inline int __dp4a(int a, int b, int sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += int8_t(a >> bit) * int8_t(b >> bit);
  return sum;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += uint8_t(a >> bit) * uint8_t(b >> bit);
  return sum;
}

// Hints for the GPU's caches.
#define DEVSHIM_LOAD(name) \
  template <class T>       \
  T name(const T* from) {  \
    return *from;          \
  }
#define DEVSHIM_STORE(name)                  \
  template <class T>                         \
  void name(T* to, devshim::Same<T> value) { \
    *to = value;                             \
  }
DEVSHIM_LOAD(__ldg)
DEVSHIM_LOAD(__ldca)
DEVSHIM_LOAD(__ldcg)
DEVSHIM_LOAD(__ldcs)
DEVSHIM_LOAD(__ldlu)
DEVSHIM_LOAD(__ldcv)
DEVSHIM_STORE(__stwb)
DEVSHIM_STORE(__stcg)
DEVSHIM_STORE(__stcs)
DEVSHIM_STORE(__stwt)

inline void __pipeline_memcpy_async(void* to, const void* from, size_t size, size_t zeros = 0) {
  memcpy(to, from, size - zeros);
  memset(static_cast<char*>(to) + size - zeros, 0, zeros);
}
inline void __pipeline_commit() {}
inline void __pipeline_wait_prior(size_t) {}
inline void __nanosleep(unsigned) { devshim::spin(); }
inline long long clock64() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_NAN __builtin_nan("")
#define CUDART_MAX_NORMAL_F FLT_MAX
#define CUDART_PI M_PI
#define CUDART_PI_F float(M_PI)
#define CUDART_PIO2_F float(M_PI_2)
#define CUDART_L2E_F float(M_LOG2E)
#define CUDART_LN2_F float(M_LN2)
#define CUDART_SQRT_HALF_F float(M_SQRT1_2)
#define CUDART_SQRT_TWO_F float(M_SQRT2)
