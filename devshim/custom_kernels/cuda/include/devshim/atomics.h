// Atomics and fences. They are templates, so that they cover torch's types and give way to a program's own overloads.
#pragma once

#include "half.h"

namespace devshim {

template <size_t Size>
using Word =
    std::conditional_t<Size == 1, uint8_t,
                       std::conditional_t<Size == 2, uint16_t, std::conditional_t<Size == 4, uint32_t, uint64_t>>>;

// Replaces the value with `next(value)`, and returns the old one.
template <class T, class Next>
T update(T* address, Next next) {
  using Bits = Word<sizeof(T)>;
#ifndef DEVSHIM_LOCKSTEP
  if (!queue.is_concurrent) {
    if (queue.watch) queue.watch(address, sizeof(T), true);
    const T old = *address;
    *address = next(old);
    return old;
  }
#endif
  Bits* const word = reinterpret_cast<Bits*>(address);
  Bits old = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(word, &old, bit_cast<Bits>(T(next(bit_cast<T>(old)))), false, __ATOMIC_ACQ_REL,
                                      __ATOMIC_RELAXED)) {
  }
  return bit_cast<T>(old);
}

// For the operations that locks and flags are made of. A thread whose update changes nothing may be waiting.
template <class T, class Next>
T update_or_spin(T* address, Next next) {
  const T old = update(address, next);
  if constexpr (std::is_integral_v<T>) {
    if (T(next(old)) == old)
      spin();
    else
      queue.has_progressed = true;
  }
  return old;
}

// `Step` is a lambda that captures nothing. vectors/calls.py knows this function by its name.
template <bool kIsAddition, class T, class Step, class... Values>
DEVSHIM_ATOMIC_STEP T atomically(T* address, Values... values) {
  return Step()(address, values...);
}

}  // namespace devshim

#define DEVSHIM_ATOMIC_IN_SCOPE(name, how, formula)                                                            \
  template <class T>                                                                                           \
  T name(T* address, devshim::Same<T> value) {                                                                 \
    const auto step = [](T* address, T value) {                                                                \
      return devshim::how(address, [value](T old) -> T { return formula; });                                   \
    };                                                                                                         \
    return devshim::atomically<!__builtin_strcmp(#formula, "old + value"), T, decltype(step)>(address, value); \
  }
#define DEVSHIM_ATOMIC(name, how, formula)                    \
  DEVSHIM_ATOMIC_IN_SCOPE(atomic##name, how, formula)         \
  DEVSHIM_ATOMIC_IN_SCOPE(atomic##name##_block, how, formula) \
  DEVSHIM_ATOMIC_IN_SCOPE(atomic##name##_system, how, formula)
DEVSHIM_ATOMIC(Add, update_or_spin, old + value)
DEVSHIM_ATOMIC(Sub, update_or_spin, old - value)
DEVSHIM_ATOMIC(Exch, update_or_spin, value)
DEVSHIM_ATOMIC(Or, update_or_spin, old | value)
DEVSHIM_ATOMIC(And, update, old& value)
DEVSHIM_ATOMIC(Xor, update, old ^ value)
DEVSHIM_ATOMIC(Min, update, value < old ? value : old)
DEVSHIM_ATOMIC(Max, update, value > old ? value : old)
DEVSHIM_ATOMIC(Inc, update, old >= value ? 0 : old + 1)
DEVSHIM_ATOMIC(Dec, update, old == 0 || old > value ? value : old - 1)

// On a GPU too, each element is atomic by itself.
template <class = void>
float2 atomicAdd(float2* address, float2 value) {
  return {atomicAdd(&address->x, value.x), atomicAdd(&address->y, value.y)};
}
template <class = void>
float4 atomicAdd(float4* address, float4 value) {
  return {atomicAdd(&address->x, value.x), atomicAdd(&address->y, value.y), atomicAdd(&address->z, value.z),
          atomicAdd(&address->w, value.w)};
}

template <class T>
T atomicCAS(T* address, devshim::Same<T> expected, devshim::Same<T> value) {
  const auto step = [](T* address, T expected, T value) {
    return devshim::update_or_spin(address, [=](T old) { return old == expected ? value : old; });
  };
  return devshim::atomically<false, T, decltype(step)>(address, expected, value);
}
#define atomicCAS_block atomicCAS
#define atomicCAS_system atomicCAS

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
inline void __threadfence_block() { __asm__ __volatile__("" ::: "memory"); }
