// The functions that GCC's and Clang's sanitizers call. No sanitizer's own library is linked.
#pragma once

#define DEVSHIM_CALLER \
  static_cast<const devshim::Frame*>(__builtin_frame_address(0))->caller, uintptr_t(__builtin_return_address(0))
#define DEVSHIM_REPORT(address, size, kind) devshim::on_access(DEVSHIM_CALLER, address, size, devshim::kind)

#define DEVSHIM_ACCESSES_OF(prefix, size)                                                          \
  void __tsan_##prefix##read##size(void* at) { DEVSHIM_REPORT(at, size, kLoad); }                  \
  void __tsan_##prefix##write##size(void* at) { DEVSHIM_REPORT(at, size, kStore); }                \
  void __tsan_##prefix##volatile_read##size(void* at) { DEVSHIM_REPORT(at, size, kVolatileLoad); } \
  void __tsan_##prefix##volatile_write##size(void* at) { DEVSHIM_REPORT(at, size, kStore); }
#define DEVSHIM_ACCESSES(size) \
  DEVSHIM_ACCESSES_OF(, size)  \
  DEVSHIM_ACCESSES_OF(unaligned_, size)

#define DEVSHIM_UPDATE(bits, name, builtin)                                                             \
  uint##bits##_t __tsan_atomic##bits##_##name(volatile uint##bits##_t* at, uint##bits##_t value, int) { \
    DEVSHIM_REPORT(at, bits / 8, kAtomicStore);                                                         \
    return builtin(at, value, __ATOMIC_SEQ_CST);                                                        \
  }
#define DEVSHIM_COMPARE_EXCHANGE(bits, strength)                                                               \
  int __tsan_atomic##bits##_compare_exchange_##strength(volatile uint##bits##_t* at, uint##bits##_t* expected, \
                                                        uint##bits##_t value, int, int) {                      \
    DEVSHIM_REPORT(at, bits / 8, kAtomicStore);                                                                \
    return __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);        \
  }
#define DEVSHIM_ATOMICS(bits)                                                                                     \
  uint##bits##_t __tsan_atomic##bits##_load(const volatile uint##bits##_t* at, int) {                             \
    DEVSHIM_REPORT(at, bits / 8, kAtomicLoad);                                                                    \
    return __atomic_load_n(at, __ATOMIC_SEQ_CST);                                                                 \
  }                                                                                                               \
  uint##bits##_t __tsan_atomic##bits##_compare_exchange_val(volatile uint##bits##_t* at, uint##bits##_t expected, \
                                                            uint##bits##_t value, int, int) {                     \
    DEVSHIM_REPORT(at, bits / 8, kAtomicStore);                                                                   \
    return __sync_val_compare_and_swap(at, expected, value);                                                      \
  }                                                                                                               \
  DEVSHIM_COMPARE_EXCHANGE(bits, strong)                                                                          \
  DEVSHIM_COMPARE_EXCHANGE(bits, weak)                                                                            \
  DEVSHIM_UPDATE(bits, store, __atomic_exchange_n)                                                                \
  DEVSHIM_UPDATE(bits, exchange, __atomic_exchange_n)                                                             \
  DEVSHIM_UPDATE(bits, fetch_add, __atomic_fetch_add)                                                             \
  DEVSHIM_UPDATE(bits, fetch_sub, __atomic_fetch_sub)                                                             \
  DEVSHIM_UPDATE(bits, fetch_and, __atomic_fetch_and)                                                             \
  DEVSHIM_UPDATE(bits, fetch_or, __atomic_fetch_or)                                                               \
  DEVSHIM_UPDATE(bits, fetch_xor, __atomic_fetch_xor)

extern "C" {

void __sanitizer_cov_trace_pc() { devshim::on_basic_block(DEVSHIM_CALLER); }

DEVSHIM_ACCESSES(1)
DEVSHIM_ACCESSES(2)
DEVSHIM_ACCESSES(4)
DEVSHIM_ACCESSES(8)
DEVSHIM_ACCESSES(16)
DEVSHIM_ATOMICS(8)
DEVSHIM_ATOMICS(16)
DEVSHIM_ATOMICS(32)
DEVSHIM_ATOMICS(64)

void __tsan_read_range(void* at, size_t size) { DEVSHIM_REPORT(at, size, kLoad); }
void __tsan_write_range(void* at, size_t size) { DEVSHIM_REPORT(at, size, kStore); }
void __tsan_atomic_thread_fence(int) {
  if (devshim::trial) devshim::trial->synchronizes = true;
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
void __tsan_atomic_signal_fence(int) {}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

// The linker sends calls of the C library here, and has the real functions under these names.
void* __real_memmove(void*, const void*, size_t);
void* __real_memset(void*, int, size_t);

void* __wrap_memmove(void* to, const void* from, size_t size) {
  DEVSHIM_REPORT(from, size, kLoad);
  if (!devshim::watched || devshim::watched->has_on_stack(to)) return __real_memmove(to, from, size);
  // The wait before the store must not change what was read.
  std::vector<char> copy;
  {
    const devshim::InRuntime scope;
    copy.assign(static_cast<const char*>(from), static_cast<const char*>(from) + size);
  }
  devshim::on_access(DEVSHIM_CALLER + 1, to, size, devshim::kStore);
  return __real_memmove(to, copy.data(), size);
}
void* __wrap_memset(void* to, int value, size_t size) {
  DEVSHIM_REPORT(to, size, kStore);
  return __real_memset(to, value, size);
}
void* __wrap_memcpy(void*, const void*, size_t) __attribute__((alias("__wrap_memmove")));
void* __tsan_memcpy(void*, const void*, size_t) __attribute__((alias("__wrap_memmove")));
void* __tsan_memmove(void*, const void*, size_t) __attribute__((alias("__wrap_memmove")));
void* __tsan_memset(void*, int, size_t) __attribute__((alias("__wrap_memset")));

}  // extern "C"
