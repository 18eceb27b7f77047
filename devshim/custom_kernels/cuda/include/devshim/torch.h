// torch's headers for CUDA: one device, and one stream.
#pragma once

#include <ATen/ATen.h>
#include <ATen/AccumulateType.h>
#include <ATen/DeviceGuard.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorUtils.h>

#include "cuda.h"

namespace c10::cuda {

struct CUDAStream {
  operator cudaStream_t() const { return nullptr; }
  cudaStream_t stream() const { return nullptr; }
  DeviceIndex device_index() const { return 0; }
  bool query() const { return true; }
  void synchronize() const {}
};
inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline CUDAStream getStreamFromPool(bool = false, int = -1) { return {}; }
inline void setCurrentCUDAStream(CUDAStream) {}
inline DeviceIndex current_device() { return 0; }
inline DeviceIndex device_count() { return 1; }
inline void set_device(int) {}
inline void device_synchronize() {}

struct CUDAGuard {
  template <class... Arguments>
  CUDAGuard(Arguments&&...) {}
  template <class T>
  void set_device(T&&) {}
  template <class T>
  void reset_device(T&&) {}
  void set_index(int) {}
};
using OptionalCUDAGuard = CUDAGuard;
using CUDAStreamGuard = CUDAGuard;
using OptionalCUDAStreamGuard = CUDAGuard;

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;

inline cudaDeviceProp* getDeviceProperties(int) {
  static cudaDeviceProp properties;
  return &properties;
}
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline int warp_size() { return 32; }
inline bool is_available() { return true; }
template <class T>
T ATenCeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace at::cuda

#define C10_CUDA_CHECK(call)                                                                      \
  do {                                                                                            \
    const cudaError_t devshim_error = (call);                                                     \
    if (devshim_error != cudaSuccess) cudaGetLastError();                                         \
    TORCH_CHECK(devshim_error == cudaSuccess, "CUDA error: ", cudaGetErrorString(devshim_error)); \
  } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define THCudaCheck C10_CUDA_CHECK
#define THCCeilDiv at::cuda::ATenCeilDiv
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define C10_LAUNCH_BOUNDS_0
#define C10_LAUNCH_BOUNDS_1(...)
#define C10_LAUNCH_BOUNDS_2(...)
#undef C10_WARP_SIZE
#define C10_WARP_SIZE 32

DEVSHIM_ATOMIC_IN_SCOPE(gpuAtomicAdd, update, old + value)
DEVSHIM_ATOMIC_IN_SCOPE(gpuAtomicAddNoReturn, update, old + value)
DEVSHIM_ATOMIC_IN_SCOPE(gpuAtomicMul, update, old* value)
DEVSHIM_ATOMIC_IN_SCOPE(gpuAtomicMax, update, value != value || value > old ? value : old)
DEVSHIM_ATOMIC_IN_SCOPE(gpuAtomicMin, update, value != value || value < old ? value : old)
template <class T>
c10::complex<T> gpuAtomicAdd(c10::complex<T>* address, devshim::Same<c10::complex<T>> value) {
  return {atomicAdd(&address->real_, value.real_), atomicAdd(&address->imag_, value.imag_)};
}

namespace at::native::memory {
template <class T, int Size>
struct alignas(sizeof(T) * Size) aligned_vector {
  T val[Size];
};
}  // namespace at::native::memory

namespace at::native {
template <class T, class Index>
void fastAtomicAdd(T* tensor, Index index, Index, T value, bool) {
  gpuAtomicAdd(tensor + index, value);
}
}  // namespace at::native
