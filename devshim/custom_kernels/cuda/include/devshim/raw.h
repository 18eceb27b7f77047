// The entry of a kernel that raw.py launches.
#pragma once

#include <exception>
#include <string>

#include "cuda.h"

namespace devshim {

// `sizes` has the grid, the block and the bytes of shared memory. The result is an error's text, or null.
template <class... Parameters>
const char* launch_from_c(void (*kernel)(Parameters...), const unsigned* sizes, void** arguments, size_t count) {
  static thread_local std::string error;
  if (count < sizeof...(Parameters)) return "the kernel has more parameters than it was given";
  try {
    cudaLaunchKernel(kernel, {sizes[0], sizes[1], sizes[2]}, {sizes[3], sizes[4], sizes[5]}, arguments, sizes[6]);
  } catch (const std::exception& failure) {
    return (error = failure.what()).c_str();
  }
  return cudaPeekAtLastError() ? cudaGetErrorString(cudaGetLastError()) : nullptr;
}

}  // namespace devshim
