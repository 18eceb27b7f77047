// expf and exp2f, for a float or a vector of them, within 2 units in the last place as CUDA's are.
// Every build uses these, so all give the same bits.
#pragma once

#define DEVSHIM_MATH     \
  template <class Float> \
  inline __attribute__((always_inline)) Float

namespace devshim {

// Adding this to a float leaves the nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

DEVSHIM_MATH clamped(Float x, float lowest, float highest) {
  x = lowest > x ? Float{} + lowest : x;
  return highest < x ? Float{} + highest : x;
}

// e^r * 2^n, given n + kRounder. It scales twice, so that subnormal results round and large ones overflow.
DEVSHIM_MATH exp_of_parts(Float r, Float shifted) {
  using Integer = decltype((r < r) + 0);
  const Float square = r * r, tail = 1.f / 24 + r * (1.f / 120) + square * (1.f / 720 + r * (1.f / 5040));
  const Float near_one = 1 + (r + square * (.5f + r * (1.f / 6) + square * tail));
  const Integer twice_biased = __builtin_bit_cast(Integer, shifted) - (0x4b400000 - 254), half = twice_biased >> 1;
  const Float first = __builtin_bit_cast(Float, half << 23),
              second = __builtin_bit_cast(Float, (twice_biased - half) << 23);
  // Masked logits come here, and some processors are slow to underflow.
  return near_one * first * (shifted > kRounder - 151 ? second : Float{});
}

DEVSHIM_MATH exp_e(Float x) {
  x = clamped(x, -105, 89);
  const Float shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  // ln(2) is in two parts, of which the first times n is exact.
  return exp_of_parts(x - n * 0x1.62ep-1f - n * 0x1.0bfbe8p-15f, shifted);
}

DEVSHIM_MATH exp_two(Float x) {
  x = clamped(x, -152, 129);
  const Float shifted = x + kRounder;
  return exp_of_parts((x - (shifted - kRounder)) * .693147181f, shifted);
}

}  // namespace devshim
