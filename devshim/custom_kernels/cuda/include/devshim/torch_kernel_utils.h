// ATen/cuda/detail/KernelUtils.h and ATen/cuda/DeviceUtils.cuh. Programs that do not include them define these names.
#pragma once

#include "torch.h"

#define CUDA_KERNEL_LOOP_TYPE(i, n, Index)                                \
  int64_t devshim_index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; \
  for (Index i = devshim_index; devshim_index < (n); devshim_index += blockDim.x * gridDim.x, i = devshim_index)
#define CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_LOOP_TYPE(i, n, int)

namespace at::cuda::detail {
constexpr int CUDA_NUM_THREADS = 1024;
inline int GET_BLOCKS(int64_t count, int64_t threads = CUDA_NUM_THREADS) { return (count + threads - 1) / threads; }
}  // namespace at::cuda::detail

#define DEVSHIM_TORCH_SHUFFLE(name, intrinsic)                                    \
  template <class T>                                                              \
  T name(T value, int lane, int width = 32, unsigned mask = devshim::kAllLanes) { \
    return intrinsic(mask, value, lane, width);                                   \
  }
DEVSHIM_TORCH_SHUFFLE(WARP_SHFL, __shfl_sync)
DEVSHIM_TORCH_SHUFFLE(WARP_SHFL_UP, __shfl_up_sync)
DEVSHIM_TORCH_SHUFFLE(WARP_SHFL_DOWN, __shfl_down_sync)
DEVSHIM_TORCH_SHUFFLE(WARP_SHFL_XOR, __shfl_xor_sync)
inline unsigned WARP_BALLOT(int vote, unsigned mask = devshim::kAllLanes) { return __ballot_sync(mask, vote); }
inline void WARP_SYNC(unsigned mask = devshim::kAllLanes) { __syncwarp(mask); }
