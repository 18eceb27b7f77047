// What an extension's runtime and a kernel that was compiled to vectors know of each other.
// Installed extensions have these layouts built in, so they must stay.
#pragma once

namespace devshim {

// Is told of a store before it happens.
using Watch = void (*)(void* address, unsigned long size, bool is_atomic);

struct VectorCall {
  const void* closure;
  // The addresses of the listing's symbols. Those of thread-local ones count from `thread_locals`.
  const unsigned long* symbols;
  unsigned long thread_locals;
  void* scratch;
  unsigned blockIdx[3], blockDim[3], gridDim[3];
  // Usually null.
  Watch watch;
};

struct VectorKernel {
  // Runs one block.
  void (*run)(const VectorCall&);
  unsigned long scratch_bytes;
};

}  // namespace devshim
