// CUDA's host API, for one device whose memory is the host's and whose work is done by the time a call returns.
#pragma once

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "intrinsics.h"

#define CUDART_VERSION 12040
#define CUDA_VERSION 12040

enum cudaError {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorNotReady = 600,
};
using cudaError_t = cudaError;
using cudaStream_t = struct CUstream_st*;
struct CUevent_st {
  long long nanoseconds;
};
using cudaEvent_t = CUevent_st*;
#define cudaStreamLegacy cudaStream_t(1)
#define cudaStreamPerThread cudaStream_t(2)
enum { cudaStreamDefault, cudaStreamNonBlocking, cudaEventDefault = 0, cudaEventDisableTiming = 2 };
enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize = 8,
  cudaFuncAttributePreferredSharedMemoryCarveout
};
enum cudaFuncCache {
  cudaFuncCachePreferNone,
  cudaFuncCachePreferShared,
  cudaFuncCachePreferL1,
  cudaFuncCachePreferEqual
};
enum cudaSharedMemConfig {
  cudaSharedMemBankSizeDefault,
  cudaSharedMemBankSizeFourByte,
  cudaSharedMemBankSizeEightByte
};

// The limits are those of compute capability 8.0, which Python sees too.
struct cudaDeviceProp {
  char name[256] = "CPU";
  int major = 8, minor = 0, warpSize = 32;
  int multiProcessorCount = sysconf(_SC_NPROCESSORS_ONLN);
  int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 2048, maxBlocksPerMultiProcessor = 32;
  int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {INT32_MAX, 65535, 65535};
  int regsPerBlock = 65536, regsPerMultiprocessor = 65536, l2CacheSize = 1 << 20, cooperativeLaunch = 0;
  size_t sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = 163 << 10, sharedMemPerMultiprocessor = 164 << 10;
  size_t totalConstMem = 64 << 10, totalGlobalMem = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
};

enum cudaDeviceAttr {
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrWarpSize,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrCooperativeLaunch,
};

namespace devshim {

#pragma GCC visibility push(hidden)
extern __thread cudaError_t last_error;
// For cudaLaunchKernel, which gets a kernel without its type, and its arguments by address.
using Unpacker = void (*)(const void* kernel, void** arguments);
void add_unpacker(const void* kernel, Unpacker);
Unpacker unpacker_of(const void* kernel, Line);
#pragma GCC visibility pop

template <class... Parameters, size_t... Positions>
void call_unpacked(void (*kernel)(Parameters...), void** arguments, std::index_sequence<Positions...>) {
  kernel(*static_cast<Parameters*>(arguments[Positions])...);
}

// What `(void*)kernel` becomes.
template <class... Parameters>
void* address_of(void (*kernel)(Parameters...)) {
  add_unpacker(reinterpret_cast<void*>(kernel), [](const void* address, void** arguments) {
    call_unpacked(reinterpret_cast<void (*)(Parameters...)>(const_cast<void*>(address)), arguments,
                  std::index_sequence_for<Parameters...>());
  });
  return reinterpret_cast<void*>(kernel);
}

template <class T>
cudaError_t answer(T* to, Same<T> value) {
  *to = value;
  return cudaSuccess;
}

}  // namespace devshim

inline cudaError_t cudaPeekAtLastError() { return devshim::last_error; }
inline cudaError_t cudaGetLastError() { return std::exchange(devshim::last_error, cudaSuccess); }
inline const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    default:
      return "invalid argument";
  }
}
inline const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

#define DEVSHIM_NOTHING_TO_DO(name)  \
  template <class... Arguments>      \
  cudaError_t name(Arguments&&...) { \
    return cudaSuccess;              \
  }
DEVSHIM_NOTHING_TO_DO(cudaDeviceSynchronize)
DEVSHIM_NOTHING_TO_DO(cudaThreadSynchronize)
DEVSHIM_NOTHING_TO_DO(cudaStreamSynchronize)
DEVSHIM_NOTHING_TO_DO(cudaStreamWaitEvent)
DEVSHIM_NOTHING_TO_DO(cudaStreamDestroy)
DEVSHIM_NOTHING_TO_DO(cudaEventSynchronize)
DEVSHIM_NOTHING_TO_DO(cudaSetDevice)
DEVSHIM_NOTHING_TO_DO(cudaFuncSetAttribute)
DEVSHIM_NOTHING_TO_DO(cudaFuncSetCacheConfig)
DEVSHIM_NOTHING_TO_DO(cudaFuncSetSharedMemConfig)
DEVSHIM_NOTHING_TO_DO(cudaDeviceSetCacheConfig)
DEVSHIM_NOTHING_TO_DO(cudaDeviceSetSharedMemConfig)

inline cudaError_t cudaGetDevice(int* device) { return devshim::answer(device, 0); }
inline cudaError_t cudaGetDeviceCount(int* count) { return devshim::answer(count, 1); }
inline cudaError_t cudaRuntimeGetVersion(int* version) { return devshim::answer(version, CUDART_VERSION); }
inline cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* to, int) { return devshim::answer(to, {}); }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  static const cudaDeviceProp p;
  const int values[] = {p.maxThreadsPerBlock,
                        int(p.sharedMemPerBlock),
                        int(p.sharedMemPerBlockOptin),
                        int(p.sharedMemPerMultiprocessor),
                        p.warpSize,
                        p.multiProcessorCount,
                        p.maxThreadsPerMultiProcessor,
                        p.major,
                        p.minor,
                        p.cooperativeLaunch};
  return devshim::answer(value, values[attribute]);
}
template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  return devshim::answer(blocks, 1);
}
template <class Kernel>
cudaError_t cudaOccupancyMaxPotentialBlockSize(int* grid, int* block, Kernel, size_t = 0, int limit = 0) {
  *grid = cudaDeviceProp().multiProcessorCount;
  return devshim::answer(block, limit ? min(limit, 256) : 256);
}

inline cudaError_t cudaStreamCreate(cudaStream_t* stream) { return devshim::answer(stream, nullptr); }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
inline cudaError_t cudaEventCreate(cudaEvent_t* event, unsigned = 0) {
  return devshim::answer(event, new CUevent_st());
}
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
inline cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t = nullptr) {
  return devshim::answer(&event->nanoseconds, clock64());
}
inline cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return devshim::answer(milliseconds, (end->nanoseconds - start->nanoseconds) / 1e6);
}

template <class T>
cudaError_t cudaMalloc(T** pointer, size_t size) {
  // Programs count on a fresh allocation being zero, which on a GPU it often is.
  *pointer = static_cast<T*>(aligned_alloc(256, (size / 256 + 1) * 256));
  if (!*pointer) return devshim::last_error = cudaErrorMemoryAllocation;
  memset((void*)*pointer, 0, size);
  return cudaSuccess;
}
template <class T>
cudaError_t cudaMallocAsync(T** pointer, size_t size, cudaStream_t) {
  return cudaMalloc(pointer, size);
}
template <class T>
cudaError_t cudaMallocManaged(T** pointer, size_t size, unsigned = 0) {
  return cudaMalloc(pointer, size);
}
template <class T>
cudaError_t cudaMallocHost(T** pointer, size_t size, unsigned = 0) {
  return cudaMalloc(pointer, size);
}
inline cudaError_t cudaFree(void* pointer) { return free(pointer), cudaSuccess; }
inline cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
inline cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  devshim::enqueue([=] { memmove(to, from, size); });
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                                   cudaStream_t = nullptr) {
  return cudaMemcpy(to, from, size, kind);
}
inline cudaError_t cudaMemset(void* to, int value, size_t size) {
  devshim::enqueue([=] { memset(to, value, size); });
  return cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t = nullptr) {
  return cudaMemset(to, value, size);
}

template <class T>
cudaError_t cudaMemcpyToSymbol(T& symbol, const void* from, size_t size, size_t offset = 0, cudaMemcpyKind kind = {},
                               cudaStream_t = nullptr) {
  return cudaMemcpy((char*)&symbol + offset, from, size, kind);
}
template <class T>
cudaError_t cudaMemcpyFromSymbol(void* to, T& symbol, size_t size, size_t offset = 0, cudaMemcpyKind kind = {},
                                 cudaStream_t = nullptr) {
  return cudaMemcpy(to, (const char*)&symbol + offset, size, kind);
}
#define cudaMemcpyToSymbolAsync cudaMemcpyToSymbol
#define cudaMemcpyFromSymbolAsync cudaMemcpyFromSymbol
template <class T>
cudaError_t cudaGetSymbolAddress(void** address, T& symbol) {
  return devshim::answer(address, (void*)&symbol);
}

inline cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                    size_t shared_bytes = 0, cudaStream_t = nullptr, devshim::Line line = {}) {
  const devshim::Unpacker unpack = devshim::unpacker_of(kernel, line);
  devshim::Configure(grid, block, shared_bytes, line), unpack(kernel, arguments);
  return cudaPeekAtLastError();
}
template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes = 0, cudaStream_t = nullptr) {
  return cudaLaunchKernel(devshim::address_of(kernel), grid, block, arguments, shared_bytes);
}
#define cudaLaunchCooperativeKernel cudaLaunchKernel
