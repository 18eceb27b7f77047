// Numbers, and vectors that hold one for each of eight threads.
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline))
#define LIKELY(condition) __builtin_expect(condition, true)

using u32 = unsigned;
using u64 = unsigned long;
using f32 = float;
using f64 = double;

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T, int kCount>
using Vector = typename VectorOf<T, kCount>::Type;
typedef u32 U32 __attribute__((vector_size(32)));
typedef int I32 __attribute__((vector_size(32)));
typedef f32 F32 __attribute__((vector_size(32)));
// Most are 32-bit numbers that were widened, so their halves are best kept apart.
struct U64 {
  U32 low, high;
};
struct F64 {
  Vector<f64, 4> first, second;
};

// Sets of lanes are bits.
constexpr u32 kAll = 255;
constexpr U32 kIota = {0, 1, 2, 3, 4, 5, 6, 7};
constexpr U32 kEven = kIota * 2, kOdd = kEven + 1;
constexpr U32 kFirstPairs = {0, 8, 1, 9, 2, 10, 3, 11}, kSecondPairs = kFirstPairs + 4;

INLINE U32 splat(u32 x) { return U32{x, x, x, x, x, x, x, x}; }
INLINE F32 splat(f32 x) { return F32{x, x, x, x, x, x, x, x}; }
INLINE U64 splat(u64 x) { return {splat(u32(x)), splat(u32(x >> 32))}; }
INLINE F64 splat(f64 x) { return {Vector<f64, 4>{x, x, x, x}, Vector<f64, 4>{x, x, x, x}}; }
template <class T>
using Wide = decltype(splat(T()));

INLINE u32 bits_of(U32 condition) { return __builtin_ia32_movmskps256(F32(condition)); }
INLINE U32 lanes_of(u32 bits) { return U32((splat(bits) & 1 << kIota) == 1 << kIota); }

// Between 64-bit numbers in the order of memory, and their halves.
template <class Four>
INLINE U64 split(Four first, Four second) {
  return {__builtin_shuffle(U32(first), U32(second), kEven), __builtin_shuffle(U32(first), U32(second), kOdd)};
}
INLINE F64 joined(U64 x) {
  return {Vector<f64, 4>(__builtin_shuffle(x.low, x.high, kFirstPairs)),
          Vector<f64, 4>(__builtin_shuffle(x.low, x.high, kSecondPairs))};
}

template <class To, class From>
INLINE auto bit_cast(From x) {
  if constexpr (sizeof(x) <= 8) {
    To result;
    __builtin_memcpy(&result, &x, sizeof(x));
    return result;
  } else if constexpr (sizeof(To) == 4 || __is_same(Wide<To>, From)) {
    return Wide<To>(x);
  } else if constexpr (__is_same(To, f64)) {
    return joined(x);
  } else {
    return split(x.first, x.second);
  }
}

INLINE u32 lane(U32 x, u32 at) { return x[at]; }
INLINE f32 lane(F32 x, u32 at) { return x[at]; }
INLINE u64 lane(const U64& x, u32 at) { return x.low[at] | u64(x.high[at]) << 32; }
INLINE f64 lane(const F64& x, u32 at) { return reinterpret_cast<const f64*>(&x)[at]; }

// For what has no vector instruction.
template <class Function, class... Vectors>
OUT_OF_LINE auto each_lane(Function function, u32 bits, Vectors... operands) {
  using Result = decltype(function(lane(operands, 0)...));
  union {
    Result numbers[8];
    Wide<Result> vector;
    F64 in_order;
  } all{};
  for (; bits; bits &= bits - 1) all.numbers[__builtin_ctz(bits)] = function(lane(operands, __builtin_ctz(bits))...);
  if constexpr (__is_same(Result, u64))
    return bit_cast<u64>(all.in_order);
  else
    return all.vector;
}

// `for_vectors` takes and returns whole registers, or is null.
template <class Function, class Floats, class... Others>
INLINE Floats by_library(void* for_vectors, Function for_one, u32 bits, Floats x, Others... others) {
  if (!LIKELY(for_vectors != nullptr)) return each_lane(for_one, bits, x, others...);
  const auto apply = [&](auto first, auto... rest) {
    return reinterpret_cast<decltype(first) (*)(decltype(first), decltype(rest)...)>(for_vectors)(first, rest...);
  };
  if constexpr (sizeof(x) == 32)
    return apply(x, others...);
  else
    return {apply(x.first, others.first...), apply(x.second, others.second...)};
}

// It tells how many floats are in registers, as printf needs. Unlike C's `...`, it does not widen them.
template <class Result, class... Arguments>
INLINE Result call_at(u64 function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments..., ...)>(function)(arguments...);
}
