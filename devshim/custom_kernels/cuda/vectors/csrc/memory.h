// Loads and stores of global and shared memory. `kSize` is in bytes, and `bits` has the lanes that take part.
#pragma once

#include "affine.h"
#include "vector_kernel.h"

// The addresses of a vector's lanes, if they are evenly spaced.
struct Strided {
  u64 first, step;
};
INLINE Strided strided(Affine<u64> address, u32 vector, u64 offset) {
  return {at_first_lane(address, vector) + offset, address.x};
}
INLINE U64 spread(Strided address) { return splat(address.first) + splat(address.step) * zext(kIota); }

template <class T>
INLINE T read(u64 address) {
  T value;
  __builtin_memcpy(&value, reinterpret_cast<const void*>(address), sizeof(T));
  return value;
}
template <int kSize, class T>
INLINE void write(u64 address, T value) {
  __builtin_memcpy(reinterpret_cast<void*>(address), &value, kSize);
}

template <class T, int kSize>
INLINE T load(u64 address) {
  return kSize == 1 ? read<unsigned char>(address) : kSize == 2 ? read<unsigned short>(address) : read<T>(address);
}

template <int kSize, class T>
INLINE void store(u64 address, T value, devshim::Watch watch) {
  if (!LIKELY(!watch)) watch(reinterpret_cast<void*>(address), kSize, false);
  write<kSize>(address, value);
}

template <class T, int kSize>
INLINE Wide<T> load_adjacent(u64 address) {
  if constexpr (kSize == 1)
    return U32(__builtin_ia32_pmovzxbd256(Vector<char, 16>(Vector<u64, 2>{read<u64>(address)})));
  else if constexpr (kSize == 2)
    return from_shorts(read<Vector<short, 8>>(address));
  else if constexpr (kSize == 4)
    return read<Wide<T>>(address);
  else
    return bit_cast<T>(F64{read<Vector<f64, 4>>(address), read<Vector<f64, 4>>(address + 32)});
}

// Single loads are as fast as AVX2's gather, and on some processors far faster.
template <class T, int kSize, class AddressOf>
INLINE Wide<T> load_apart(AddressOf address_of) {
#define AT(lane) load<T, kSize>(address_of(lane))
  if constexpr (kSize <= 4) {
    return Wide<T>{AT(0), AT(1), AT(2), AT(3), AT(4), AT(5), AT(6), AT(7)};
  } else {
    const Vector<T, 4> first{AT(0), AT(1), AT(2), AT(3)}, second{AT(4), AT(5), AT(6), AT(7)};
    return bit_cast<T>(F64{Vector<f64, 4>(first), Vector<f64, 4>(second)});
  }
#undef AT
}

template <int kSize>
INLINE bool are_adjacent(U64 address) {
  return bits_of(eq(address, splat(lane(address, 0)) + zext(kIota * kSize))) == kAll;
}

// The halves come apart, so that they are passed in registers.
template <class T, int kSize>
OUT_OF_LINE Wide<T> gather(U32 low, U32 high, u32 bits) {
  if (!bits) return splat(T());
  U64 address{low, high};
  if (bits == kAll && are_adjacent<kSize>(address)) return load_adjacent<T, kSize>(lane(address, 0));
  // Inactive lanes read what an active one does.
  const U32 any_active = splat(ctz(bits));
  const U64 safe{__builtin_shuffle(low, any_active), __builtin_shuffle(high, any_active)};
  address = select(lanes_of(bits), address, safe);
  if (bits_of(eq(address, safe)) == kAll) return splat(load<T, kSize>(lane(safe, 0)));
  const volatile F64 in_order = joined(address);
  return load_apart<T, kSize>([&](u32 at) { return reinterpret_cast<const volatile u64*>(&in_order)[at]; });
}

template <class T, int kSize>
INLINE Wide<T> load(U64 address, u32 bits) {
  return gather<T, kSize>(address.low, address.high, bits);
}

template <class T, int kSize>
OUT_OF_LINE Wide<T> load_strided(u64 first, u64 step, u32 bits) {
  if (bits != kAll) return load<T, kSize>(spread(Strided{first, step}), bits);
  return load_apart<T, kSize>([=](u32 at) { return first + at * step; });
}

template <class T, int kSize>
INLINE Wide<T> load(Strided address, u32 bits) {
  const auto [first, step] = address;
  if (LIKELY(bits == kAll)) {
    if (LIKELY(step == kSize)) return load_adjacent<T, kSize>(first);
    if (!step) return splat(load<T, kSize>(first));
    // The fields of pairs. Neither vector reaches past the last lane's.
    if constexpr (kSize == 2) {
      if (__builtin_constant_p(step) && step == 4)
        return from_halves(read<Vector<u32, 4>>(first), read<Vector<u32, 4>>(first + 14) >> 16);
    } else if constexpr (kSize == 4) {
      if (__builtin_constant_p(step) && step == 8)
        return __builtin_shuffle(read<Wide<T>>(first), read<Wide<T>>(first + 28), U32{0, 2, 4, 6, 9, 11, 13, 15});
    }
  }
  return load_strided<T, kSize>(first, step, bits);
}

template <int kSize, class Values>
INLINE void store_adjacent(u64 address, Values values) {
  if constexpr (kSize == 1) {
    write<8>(address, __builtin_ia32_packuswb128(to_shorts(values & 255), Vector<short, 8>{}));
  } else if constexpr (kSize == 2) {
    write<16>(address, to_shorts(values));
  } else if constexpr (kSize == 4) {
    write<32>(address, values);
  } else {
    const F64 in_order = bit_cast<f64>(values);
    write<32>(address, in_order.first), write<32>(address + 32, in_order.second);
  }
}

// Of the lanes that share an address, the last wins.
template <int kSize, class Values>
OUT_OF_LINE void scatter(U32 low, U32 high, Values values, u32 bits, devshim::Watch watch) {
  const U64 address{low, high};
  if (bits == kAll && !watch && are_adjacent<kSize>(address)) return store_adjacent<kSize>(lane(address, 0), values);
  for (; bits; bits &= bits - 1) store<kSize>(lane(address, ctz(bits)), lane(values, ctz(bits)), watch);
}

template <int kSize, class Values>
INLINE void store(U64 address, Values values, u32 bits, devshim::Watch watch) {
  scatter<kSize>(address.low, address.high, values, bits, watch);
}

template <int kSize, class Values>
OUT_OF_LINE void store_strided(u64 first, u64 step, Values values, devshim::Watch watch) {
#pragma GCC unroll 8
  for (u32 at = 0; at < 8; ++at) store<kSize>(first + at * step, lane(values, at), watch);
}

// All lanes take part.
template <int kSize, class Values>
INLINE void store(Strided address, Values values, u32, devshim::Watch watch) {
  if (LIKELY(address.step == kSize && !watch)) return store_adjacent<kSize>(address.first, values);
  store_strided<kSize>(address.first, address.step, values, watch);
}
