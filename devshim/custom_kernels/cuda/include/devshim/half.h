// __half and __nv_bfloat16. Each operation computes in float, and rounds once.
// Operators are templates, so that a program may define its own, as torch's flags invite it to.
#pragma once

#include "intrinsics.h"

namespace devshim {

struct Binary16 {
#if defined(__F16C__) && defined(__FLT16_MAX__) || defined(__aarch64__)
#ifdef __aarch64__
  using Native = __fp16;
#else
  using Native = _Float16;
#endif
  static uint16_t pack(float value) {
    const Native narrow = value;
    return *reinterpret_cast<const uint16_t*>(&narrow);
  }
  static float unpack(uint16_t bits) {
    float wide = *reinterpret_cast<const Native*>(&bits);
#ifdef DEVSHIM_VECTORS
    // Or GCC would compare and widen the narrow value itself, through its library.
    __asm__("" : "+x"(wide));
#endif
    return wide;
  }
#else
  static uint16_t pack(float value) {
    const uint16_t sign = __float_as_uint(value) >> 16 & 0x8000;
    const float size = fabsf(value);
    if (!(size < 65520.f)) return sign | (size != size ? 0x7e00 : 0x7c00);
    if (size < 0x1p-14f) return sign | uint16_t(rintf(size * 0x1p24f));
    const unsigned bits = __float_as_uint(size) - (112u << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
  static float unpack(uint16_t bits) {
    const unsigned rest = bits & 0x7fff;
    const float size =
        rest < 0x400 ? rest * 0x1p-24f : __uint_as_float((rest << 13) + ((rest < 0x7c00 ? 112u : 224u) << 23));
    return bits & 0x8000 ? -size : size;
  }
#endif
};

struct BFloat16 {
  static uint16_t pack(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static float unpack(uint16_t bits) { return __uint_as_float(unsigned(bits) << 16); }
};

// torch's type for the same format, which converts from CUDA's only under nvcc.
template <class T, class = void>
constexpr bool is_torch_half = false;
template <class T>
constexpr bool is_torch_half<T, std::void_t<typename T::from_bits_t>> = sizeof(T) == 2;

}  // namespace devshim

#define DEVSHIM_HALF_TYPES(H, Format)                                             \
  struct H##_raw {                                                                \
    unsigned short x;                                                             \
  };                                                                              \
  struct H {                                                                      \
    using IsHalf = H;                                                             \
    unsigned short __x;                                                           \
    H() = default;                                                                \
    constexpr H(H##_raw raw) : __x(raw.x) {}                                      \
    template <class T, class = std::enable_if_t<std::is_convertible_v<T, float>>> \
    H(const T& value) : __x(devshim::Format::pack(float(value))) {}               \
    operator float() const { return devshim::Format::unpack(__x); }               \
    operator H##_raw() const { return {__x}; }                                    \
    template <class T, class = std::enable_if_t<devshim::is_torch_half<T>>>       \
    operator T() const {                                                          \
      return T(devshim::Format::unpack(__x));                                     \
    }                                                                             \
  };                                                                              \
  struct alignas(4) H##2 {                                                        \
    using IsPair = H##2;                                                          \
    H x, y;                                                                       \
    H##2() = default;                                                             \
    H##2(H x, H y) : x(x), y(y) {}                                                \
  };
DEVSHIM_HALF_TYPES(__half, Binary16)
DEVSHIM_HALF_TYPES(__nv_bfloat16, BFloat16)
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

#define DEVSHIM_HALF_OPERATOR(op)                                          \
  template <class H>                                                       \
  typename H::IsHalf operator op(const H& a, const H& b) {                 \
    return float(a) op float(b);                                           \
  }                                                                        \
  template <class H>                                                       \
  typename H::IsPair operator op(const H& a, const H& b) {                 \
    return {a.x op b.x, a.y op b.y};                                       \
  }                                                                        \
  template <class H>                                                       \
  typename H::IsHalf& operator op## = (H & a, const devshim::Same<H>& b) { \
    return a = a op b;                                                     \
  }                                                                        \
  template <class H>                                                       \
  typename H::IsPair& operator op## = (H & a, const devshim::Same<H>& b) { \
    return a = a op b;                                                     \
  }
DEVSHIM_HALF_OPERATOR(+)
DEVSHIM_HALF_OPERATOR(-)
DEVSHIM_HALF_OPERATOR(*)
DEVSHIM_HALF_OPERATOR(/)
template <class H>
typename H::IsHalf operator-(const H& a) {
  return -float(a);
}
template <class H>
typename H::IsPair operator-(const H& a) {
  return {-a.x, -a.y};
}

#define DEVSHIM_HALF_UNARY(H, name, pair_name, formula) \
  inline H name(H value) {                              \
    const float a = value;                              \
    return formula;                                     \
  }                                                     \
  inline H##2 pair_name(H##2 a) { return {name(a.x), name(a.y)}; }
#define DEVSHIM_HALF_BINARY(H, name, formula) \
  inline H __h##name(H left, H right) {       \
    const float a = left, b = right;          \
    return formula;                           \
  }                                           \
  inline H##2 __h##name##2(H##2 a, H##2 b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }
#define DEVSHIM_HALF_COMPARISON(H, name, op)                                                       \
  inline bool __h##name(H a, H b) { return float(a) op float(b); }                                 \
  inline bool __hb##name##2(H##2 a, H##2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
  inline H##2 __h##name##2(H##2 a, H##2 b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }

#define DEVSHIM_HALF_FUNCTIONS(H, word)                                                                  \
  DEVSHIM_HALF_BINARY(H, add, a + b)                                                                     \
  DEVSHIM_HALF_BINARY(H, sub, a - b)                                                                     \
  DEVSHIM_HALF_BINARY(H, mul, a* b)                                                                      \
  DEVSHIM_HALF_BINARY(H, div, a / b)                                                                     \
  DEVSHIM_HALF_BINARY(H, max, fmaxf(a, b))                                                               \
  DEVSHIM_HALF_BINARY(H, min, fminf(a, b))                                                               \
  DEVSHIM_HALF_COMPARISON(H, eq, ==)                                                                     \
  DEVSHIM_HALF_COMPARISON(H, ne, !=)                                                                     \
  DEVSHIM_HALF_COMPARISON(H, lt, <)                                                                      \
  DEVSHIM_HALF_COMPARISON(H, le, <=)                                                                     \
  DEVSHIM_HALF_COMPARISON(H, gt, >)                                                                      \
  DEVSHIM_HALF_COMPARISON(H, ge, >=)                                                                     \
  DEVSHIM_HALF_UNARY(H, __hneg, __hneg2, -a)                                                             \
  DEVSHIM_HALF_UNARY(H, __habs, __habs2, fabsf(a))                                                       \
  DEVSHIM_HALF_UNARY(H, hexp, h2exp, expf(a))                                                            \
  DEVSHIM_HALF_UNARY(H, hexp2, h2exp2, exp2f(a))                                                         \
  DEVSHIM_HALF_UNARY(H, hlog, h2log, logf(a))                                                            \
  DEVSHIM_HALF_UNARY(H, hlog2, h2log2, log2f(a))                                                         \
  DEVSHIM_HALF_UNARY(H, hsin, h2sin, sinf(a))                                                            \
  DEVSHIM_HALF_UNARY(H, hcos, h2cos, cosf(a))                                                            \
  DEVSHIM_HALF_UNARY(H, htanh, h2tanh, tanhf(a))                                                         \
  DEVSHIM_HALF_UNARY(H, hsqrt, h2sqrt, sqrtf(a))                                                         \
  DEVSHIM_HALF_UNARY(H, hrsqrt, h2rsqrt, rsqrtf(a))                                                      \
  DEVSHIM_HALF_UNARY(H, hrcp, h2rcp, 1 / a)                                                              \
  DEVSHIM_HALF_UNARY(H, hfloor, h2floor, floorf(a))                                                      \
  DEVSHIM_HALF_UNARY(H, hceil, h2ceil, ceilf(a))                                                         \
  DEVSHIM_HALF_UNARY(H, hrint, h2rint, rintf(a))                                                         \
  DEVSHIM_HALF_UNARY(H, htrunc, h2trunc, truncf(a))                                                      \
  DEVSHIM_TO_INTEGERS(word, H)                                                                           \
  inline H __hfma(H a, H b, H c) { return fmaf(a, b, c); }                                               \
  inline H##2 __hfma2(H##2 a, H##2 b, H##2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  inline H##2 __h2div(H##2 a, H##2 b) { return a / b; }                                                  \
  inline bool __hisnan(H a) { return isnan(float(a)); }                                                  \
  inline int __hisinf(H a) { return isinf(float(a)) ? (float(a) > 0 ? 1 : -1) : 0; }                     \
  inline H __float2##word(float a) { return a; }                                                         \
  inline H __float2##word##_rn(float a) { return a; }                                                    \
  inline H __double2##word(double a) { return a; }                                                       \
  inline float __##word##2float(H a) { return a; }                                                       \
  inline float2 __##word##22float2(H##2 a) { return {a.x, a.y}; }                                        \
  inline H##2 __float22##word##2_rn(float2 a) { return {a.x, a.y}; }                                     \
  inline H##2 __floats2##word##2_rn(float x, float y) { return {x, y}; }                                 \
  inline H##2 __float2##word##2_rn(float a) { return {a, a}; }                                           \
  inline H##2 __##word##2##word##2(H a) { return {a, a}; }                                               \
  inline H##2 __halves2##word##2(H x, H y) { return {x, y}; }                                            \
  inline H##2 make_##word##2(H x, H y) { return {x, y}; }                                                \
  inline float __low2float(H##2 a) { return a.x; }                                                       \
  inline float __high2float(H##2 a) { return a.y; }                                                      \
  inline H __low2##word(H##2 a) { return a.x; }                                                          \
  inline H __high2##word(H##2 a) { return a.y; }                                                         \
  inline H##2 __low2##word##2(H##2 a) { return {a.x, a.x}; }                                             \
  inline H##2 __high2##word##2(H##2 a) { return {a.y, a.y}; }                                            \
  inline H##2 __lowhigh2highlow(H##2 a) { return {a.y, a.x}; }                                           \
  inline unsigned short __##word##_as_ushort(H a) { return a.__x; }                                      \
  inline short __##word##_as_short(H a) { return a.__x; }                                                \
  inline H __ushort_as_##word(unsigned short bits) { return H##_raw{bits}; }                             \
  inline H __short_as_##word(short bits) { return __ushort_as_##word(bits); }
DEVSHIM_HALF_FUNCTIONS(__half, half)
DEVSHIM_HALF_FUNCTIONS(__nv_bfloat16, bfloat16)
