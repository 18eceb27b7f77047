// Variables in shared memory are thread-local, so they lie in this library's block of thread-local storage.
#pragma once

#include <link.h>

#include <cstdint>

namespace devshim {

struct Range {
  uintptr_t start, size;
  bool has(const void* address) const { return uintptr_t(address) - start < size; }
};

inline const Range& thread_locals() {
  static __thread Range range;
  const auto visit = [](dl_phdr_info* library, size_t, void*) -> int {
    for (const auto* segment = library->dlpi_phdr; segment != library->dlpi_phdr + library->dlpi_phnum; ++segment) {
      const Range candidate{uintptr_t(library->dlpi_tls_data), segment->p_memsz};
      if (segment->p_type == PT_TLS && candidate.has(&range)) range = candidate;
    }
    return range.size != 0;
  };
  if (!range.size) dl_iterate_phdr(visit, nullptr);
  return range;
}

}  // namespace devshim
