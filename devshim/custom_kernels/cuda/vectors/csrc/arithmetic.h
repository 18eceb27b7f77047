// The operations of ir.py, on numbers and on vectors, with a GPU's result where C++ has none.
// They also run on what inactive lanes hold, so none may trap.
#pragma once

#include "exponential.h"
#include "lanes.h"

// Vectors that have no overload of their own go lane by lane.
#define BY_LANES(name)                                                          \
  template <class... Vectors>                                                   \
  INLINE auto name(Vectors... all) {                                            \
    return each_lane([](auto... each) { return name(each...); }, kAll, all...); \
  }

INLINE u32 low(u64 x) { return x; }
INLINE u32 high(u64 x) { return x >> 32; }
INLINE u64 pair(u32 low, u32 high) { return low | u64(high) << 32; }
INLINE u64 zext(u32 x) { return x; }
INLINE u64 sext(u32 x) { return int(x); }
INLINE U32 low(U64 x) { return x.low; }
INLINE U32 high(U64 x) { return x.high; }
INLINE U64 pair(U32 low, U32 high) { return {low, high}; }
INLINE U64 zext(U32 x) { return {x, U32{}}; }
INLINE U64 sext(U32 x) { return {x, U32(I32(x) >> 31)}; }

#define COMPARISON(name, op)                                      \
  template <class T>                                              \
  INLINE auto name(T a, T b) {                                    \
    if constexpr (sizeof(T) <= 8)                                 \
      return -u32(a op b);                                        \
    else if constexpr (sizeof(T) == 32)                           \
      return U32(a op b);                                         \
    else                                                          \
      return split(a.first op b.first, a.second op b.second).low; \
  }
COMPARISON(eq, ==)
COMPARISON(lt, <)
COMPARISON(le, <=)
INLINE u32 slt(u32 a, u32 b) { return lt(int(a), int(b)); }
INLINE u32 slt(u64 a, u64 b) { return lt(long(a), long(b)); }
INLINE U32 slt(U32 a, U32 b) { return lt(I32(a), I32(b)); }
INLINE U32 eq(U64 a, U64 b) { return eq(a.low, b.low) & eq(a.high, b.high); }
INLINE U32 lt(U64 a, U64 b) { return lt(a.high, b.high) | (eq(a.high, b.high) & lt(a.low, b.low)); }
INLINE U32 slt(U64 a, U64 b) { return slt(a.high, b.high) | (eq(a.high, b.high) & lt(a.low, b.low)); }

template <class T>
INLINE T select(u32 condition, T a, T b) {
  return condition ? a : b;
}
INLINE F32 select(U32 condition, F32 a, F32 b) { return I32(condition) < 0 ? a : b; }
INLINE U32 select(U32 condition, U32 a, U32 b) { return I32(condition) < 0 ? a : b; }
INLINE U64 select(U32 condition, U64 a, U64 b) {
  return {select(condition, a.low, b.low), select(condition, a.high, b.high)};
}
INLINE F64 select(U32 condition, F64 a, F64 b) {
  const F64 wide = joined({condition, condition});
  return {Vector<long, 4>(wide.first) < 0 ? a.first : b.first, Vector<long, 4>(wide.second) < 0 ? a.second : b.second};
}

// A GPU shifts every bit out if the count is the width or more. So do AVX2's shifts.
#define SHIFTS(T, Signed, bits)                                          \
  INLINE T shl(T x, u32 count) { return count < bits ? x << count : 0; } \
  INLINE T shr(T x, u32 count) { return count < bits ? x >> count : 0; } \
  INLINE T sar(T x, u32 count) { return Signed(x) >> (count < bits ? count : bits - 1); }
SHIFTS(u32, int, 32)
SHIFTS(u64, long, 64)
#define VECTOR_SHIFT(name, instruction, by_constant)                                                  \
  INLINE U32 name(U32 x, U32 count) { return U32(__builtin_ia32_##instruction(I32(x), I32(count))); } \
  INLINE U32 name(U32 x, u32 count) {                                                                 \
    return __builtin_constant_p(count) && count < 32 ? U32(by_constant) : name(x, splat(count));      \
  }
VECTOR_SHIFT(shl, psllv8si, x << count)
VECTOR_SHIFT(shr, psrlv8si, x >> count)
VECTOR_SHIFT(sar, psrav8si, I32(x) >> count)
// A count that wraps around to a large one adds nothing.
template <class Count>
INLINE U64 shl(U64 x, Count count) {
  return {shl(x.low, count), shl(x.high, count) | shr(x.low, 32 - count) | shl(x.low, count - 32)};
}
template <class Count>
INLINE U64 shr(U64 x, Count count) {
  return {shr(x.low, count) | shl(x.high, 32 - count) | shr(x.high, count - 32), shr(x.high, count)};
}
template <class Count>
INLINE U64 sar(U64 x, Count count) {
  const U32 sign = sar(x.high, 31u);
  const U64 shifted = shr(U64{x.low ^ sign, x.high ^ sign}, count);
  return {shifted.low ^ sign, shifted.high ^ sign};
}

INLINE u32 umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
INLINE u32 smulhi(u32 a, u32 b) { return sext(a) * sext(b) >> 32; }
INLINE u64 umulhi(u64 a, u64 b) { return __uint128_t(a) * b >> 64; }
INLINE u64 smulhi(u64 a, u64 b) { return __int128_t(long(a)) * long(b) >> 64; }
INLINE U32 umulhi(U32 a, U32 b) {
  const auto of_odd = [](U32 x) { return I32(Vector<u64, 4>(x) >> 32); };
  return __builtin_shuffle(U32(__builtin_ia32_pmuludq256(I32(a), I32(b))),
                           U32(__builtin_ia32_pmuludq256(of_odd(a), of_odd(b))), U32{1, 9, 3, 11, 5, 13, 7, 15});
}
INLINE U32 smulhi(U32 a, U32 b) { return umulhi(a, b) - (sar(a, 31u) & b) - (sar(b, 31u) & a); }
BY_LANES(umulhi)
BY_LANES(smulhi)

// A comparison that holds is -1, which serves as the carry.
INLINE U64 operator+(U64 a, U64 b) { return {a.low + b.low, a.high + b.high - lt(a.low + b.low, a.low)}; }
INLINE U64 operator-(U64 a, U64 b) { return {a.low - b.low, a.high - b.high + lt(a.low, b.low)}; }
INLINE U64 operator*(U64 a, U64 b) { return {a.low * b.low, umulhi(a.low, b.low) + a.low * b.high + a.high * b.low}; }
#define ON_BOTH(T, op, one, other) \
  INLINE T operator op(T a, T b) { return {a.one op b.one, a.other op b.other}; }
ON_BOTH(U64, &, low, high)
ON_BOTH(U64, |, low, high)
ON_BOTH(U64, ^, low, high)
ON_BOTH(F64, +, first, second)
ON_BOTH(F64, -, first, second)
ON_BOTH(F64, *, first, second)
ON_BOTH(F64, /, first, second)

#define ON_BITS(T, suffix, bits)                                    \
  INLINE T popcount(T x) { return __builtin_popcount##suffix(x); }  \
  INLINE T clz(T x) { return x ? __builtin_clz##suffix(x) : bits; } \
  INLINE T ctz(T x) { return x ? __builtin_ctz##suffix(x) : bits; } \
  INLINE T bswap(T x) { return __builtin_bswap##bits(x); }
ON_BITS(u32, , 32)
ON_BITS(u64, l, 64)
BY_LANES(popcount)
BY_LANES(clz)
BY_LANES(ctz)
BY_LANES(bswap)

template <class Half>
INLINE Half half_of(const U32& x, int which) {
  return which ? Half(__builtin_ia32_vextractf128_si256(I32(x), 1)) : Half(__builtin_ia32_si_si256(I32(x)));
}
template <class Half>
INLINE U32 from_halves(Half first, Half second) {
  return U32(
      __builtin_ia32_vinsertf128_si256(__builtin_ia32_si256_si(Vector<int, 4>(first)), Vector<int, 4>(second), 1));
}

template <class To, class From>
INLINE auto convert(From x) {
  if constexpr (sizeof(x) <= 8) {
    return To(x);
  } else if constexpr (sizeof(To) == 8) {
    const auto widened = [&](int which) { return __builtin_ia32_cvtps2pd256(half_of<Vector<f32, 4>>(U32(x), which)); };
    return F64{widened(0), widened(1)};
  } else {
    return F32(from_halves(__builtin_ia32_cvtpd2ps256(x.first), __builtin_ia32_cvtpd2ps256(x.second)));
  }
}

template <class To, class From>
INLINE auto from_signed(From x) {
  if constexpr (sizeof(x) <= 8) {
    return sizeof(x) == 4 ? To(int(x)) : To(long(x));
  } else if constexpr (sizeof(x) == 64) {
    if (LIKELY(bits_of(eq(x, sext(x.low))) == kAll)) return from_signed<To>(x.low);
    return each_lane([](u64 each) { return from_signed<To>(each); }, kAll, x);
  } else if constexpr (sizeof(To) == 8) {
    const auto widened = [&](int which) { return __builtin_ia32_cvtdq2pd256(half_of<Vector<int, 4>>(x, which)); };
    return F64{widened(0), widened(1)};
  } else {
    return __builtin_convertvector(I32(x), F32);
  }
}

template <class To, class From>
INLINE auto from_unsigned(From x) {
  if constexpr (sizeof(x) <= 8)
    return To(x);
  else
    return each_lane([](auto each) { return To(each); }, kAll, x);
}

// A GPU saturates. NaN gives zero from 32 bits to 32, and otherwise the top bit alone.
template <class Integer, class Float>
INLINE Integer saturated(Float x, Integer lowest, Integer highest) {
  if (x != x) return sizeof(Integer) + sizeof(Float) == 8 ? 0 : u64(1) << (8 * sizeof(Integer) - 1);
  return x <= f64(lowest) ? lowest : x >= f64(highest) ? highest : Integer(x);
}

template <class To, class From>
INLINE auto to_signed(From x) {
  if constexpr (sizeof(x) <= 8) {
    return sizeof(To) == 4 ? To(saturated(x, ~__INT_MAX__, __INT_MAX__))
                           : To(saturated(x, ~__LONG_MAX__, __LONG_MAX__));
  } else if constexpr (sizeof(x) == 32 && sizeof(To) == 4) {
    // x86 gives the lowest integer for all that is out of range.
    return (U32(__builtin_ia32_cvttps2dq256(x)) ^ le(splat(0x1p31f), x)) & eq(x, x);
  } else {
    return each_lane([](auto each) { return to_signed<To>(each); }, kAll, x);
  }
}

template <class To, class From>
INLINE auto to_unsigned(From x) {
  if constexpr (sizeof(x) <= 8)
    return saturated(x, To(0), ~To(0));
  else
    return each_lane([](auto each) { return to_unsigned<To>(each); }, kAll, x);
}

// A division by zero gives all ones, as NVIDIA's does.
#define DIVISIONS(T, Signed)                                                            \
  INLINE T udiv(T a, T b) { return b ? a / b : -1; }                                    \
  INLINE T umod(T a, T b) { return b ? a % b : -1; }                                    \
  INLINE T sdiv(T a, T b) { return !b ? -1 : b == T(-1) ? -a : Signed(a) / Signed(b); } \
  INLINE T smod(T a, T b) { return !b ? -1 : b == T(-1) ? 0 : Signed(a) % Signed(b); }
DIVISIONS(u32, int)
DIVISIONS(u64, long)

// Doubles hold 32-bit quotients exactly enough.
INLINE U32 sdiv(U32 a, U32 b) {
  const F64 exact = from_signed<f64>(a) / from_signed<f64>(b);
  return from_halves(__builtin_ia32_cvttpd2dq256(exact.first), __builtin_ia32_cvttpd2dq256(exact.second)) |
         eq(b, U32{});
}
INLINE U32 smod(U32 a, U32 b) { return (a - sdiv(a, b) * b) | eq(b, U32{}); }

#define DIVISION_OF_SMALL(name, T, is_small, result)                          \
  INLINE T name(T a, T b) {                                                   \
    if (LIKELY(is_small)) return result;                                      \
    return each_lane([](auto... each) { return name(each...); }, kAll, a, b); \
  }
INLINE bool are_small(U64 a, U64 b) { return bits_of(eq(a.high | b.high, U32{}) & ~(a.low | b.low)) == kAll; }
DIVISION_OF_SMALL(udiv, U32, !bits_of(a | b), sdiv(a, b))
DIVISION_OF_SMALL(umod, U32, !bits_of(a | b), smod(a, b))
DIVISION_OF_SMALL(udiv, U64, are_small(a, b), sext(sdiv(a.low, b.low)))
DIVISION_OF_SMALL(umod, U64, are_small(a, b), sext(smod(a.low, b.low)))
DIVISION_OF_SMALL(sdiv, U64, are_small(a, b), sext(sdiv(a.low, b.low)))
DIVISION_OF_SMALL(smod, U64, are_small(a, b), sext(smod(a.low, b.low)))

#define ON_FLOATS(name, instruction, ...)                                                  \
  INLINE f32 name(f32 x) { return __builtin_##name##f(x); }                                \
  INLINE f64 name(f64 x) { return __builtin_##name(x); }                                   \
  INLINE F32 name(F32 x) { return __builtin_ia32_##instruction##ps256(x, ##__VA_ARGS__); } \
  INLINE F64 name(F64 x) {                                                                 \
    return {__builtin_ia32_##instruction##pd256(x.first, ##__VA_ARGS__),                   \
            __builtin_ia32_##instruction##pd256(x.second, ##__VA_ARGS__)};                 \
  }
ON_FLOATS(sqrt, sqrt)
ON_FLOATS(rint, round, 8)
ON_FLOATS(floor, round, 9)
ON_FLOATS(ceil, round, 10)
ON_FLOATS(trunc, round, 11)

INLINE f32 fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
INLINE f64 fma(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
INLINE F32 fma(F32 a, F32 b, F32 c) { return __builtin_ia32_vfmaddps256(a, b, c); }
BY_LANES(fma)

using devshim::exp_e;
using devshim::exp_two;

// Between eight 16-bit numbers, and the low bits of the lanes.
INLINE U32 from_shorts(Vector<short, 8> x) { return U32(__builtin_ia32_pmovzxwd256(x)); }
INLINE Vector<short, 8> to_shorts(U32 x) {
  return __builtin_ia32_packusdw128(half_of<Vector<int, 4>>(x & 0xffff, 0), half_of<Vector<int, 4>>(x & 0xffff, 1));
}
INLINE U32 pack_half(F32 x) { return from_shorts(__builtin_ia32_vcvtps2ph256(x, 8)); }
INLINE F32 unpack_half(U32 x) { return __builtin_ia32_vcvtph2ps256(to_shorts(x)); }
INLINE u32 pack_half(f32 x) { return pack_half(splat(x))[0]; }
INLINE f32 unpack_half(u32 x) { return unpack_half(splat(x))[0]; }
