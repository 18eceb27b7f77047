// The threads' local arrays, as frame.py lays them out.
#pragma once

#include "masks.h"

// For each vector of threads, the words of their stack frames. The spare ones take what is out of bounds.
using Frames = U32[kLocalBytes / 4 + 6];
using Locals = Frames[kLocalBytes ? kVectors : 0];

// For the layout in which each thread's bytes stay together.
INLINE U64 frame_end(Locals& locals, u32 vector) {
  return splat(reinterpret_cast<u64>(&locals[vector])) + zext((kIota + 1) * kLocalBytes);
}

INLINE u32 in_bounds(u64 offset) { return offset < kLocalBytes ? offset : kLocalBytes; }

template <class T, int kSize>
INLINE Wide<T> load_local(const Frames& frames, u64 offset, u32) {
  if constexpr (kSize == 8) {
    return bit_cast<T>(pair(load_local<u32, 4>(frames, offset, kAll), load_local<u32, 4>(frames, offset + 4, kAll)));
  } else {
    const U32* const word = frames + in_bounds(offset) / 4;
    const u32 shift = offset % 4 * 8;
    if (LIKELY(!shift)) return bit_cast<T>(word[0]);
    return bit_cast<T>(shift + 8 * kSize <= 32 ? word[0] >> shift : word[0] >> shift | word[1] << (32 - shift));
  }
}

template <int kSize, class Values>
INLINE void store_local(Frames& frames, u64 offset, Values values, u32 bits) {
  if constexpr (kSize == 8) {
    const U64 halves = bit_cast<u64>(values);
    store_local<4>(frames, offset, halves.low, bits), store_local<4>(frames, offset + 4, halves.high, bits);
  } else {
    U32* const word = frames + in_bounds(offset) / 4;
    const u32 shift = offset % 4 * 8;
    const U32 changing = lanes_of(bits) & ~0u >> (32 - 8 * kSize), given = U32(values) & changing;
    if (kSize == 4 && LIKELY(!shift)) return void(word[0] = select(changing, U32(values), word[0]));
    word[0] = (word[0] & ~(changing << shift)) | given << shift;
    if (shift + 8 * kSize > 32) word[1] = (word[1] & ~(changing >> (32 - shift))) | given >> (32 - shift);
  }
}

// Calls `access` for each offset, with the lanes that have it.
template <class Access>
INLINE void for_each_offset(U64 offsets, u32 bits, Access access) {
  while (bits) {
    const u64 offset = lane(offsets, ctz(bits));
    const u32 alike = bits & bits_of(eq(offsets, splat(offset)));
    access(offset, alike);
    bits &= ~alike;
  }
}

template <class T, int kSize>
OUT_OF_LINE Wide<T> load_local(const Frames& frames, U64 offsets, u32 bits) {
  Wide<T> found{};
  for_each_offset(offsets, bits, [&](u64 offset, u32 alike) {
    found = select(lanes_of(alike), load_local<T, kSize>(frames, offset, alike), found);
  });
  return found;
}

template <int kSize, class Values>
OUT_OF_LINE void store_local(Frames& frames, U64 offsets, Values values, u32 bits) {
  for_each_offset(offsets, bits, [&](u64 offset, u32 alike) { store_local<kSize>(frames, offset, values, alike); });
}
