#include <cooperative_groups.h>
#include <mma.h>

#define KERNEL extern "C" __global__ void

__device__ void last_warp(volatile float* sums, int at) {
  for (int gap = 32; gap; gap /= 2) sums[at] += sums[at + gap];
}

// No barrier in the last warp.
KERNEL old_reduction(const float* x, float* out) {
  __shared__ float sums[128];
  sums[threadIdx.x] = x[blockIdx.x * 128 + threadIdx.x];
  __syncthreads();
  if (threadIdx.x < 64) sums[threadIdx.x] += sums[threadIdx.x + 64];
  __syncthreads();
  if (threadIdx.x < 32) last_warp(sums, threadIdx.x);
  if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}

// Lanes that skip the store must not run ahead into the next round.
KERNEL scan_with_divergence(float* x) {
  extern __shared__ float buffer[];
  float* const mine = buffer + threadIdx.x;
  *mine = x[blockIdx.x * 32 + threadIdx.x];
  for (int gap = 1; gap < 32; gap *= 2) {
    const float before = buffer[(threadIdx.x - gap) % 32];
    if (threadIdx.x >= gap) *mine += before;
  }
  x[blockIdx.x * 32 + threadIdx.x] = buffer[31 - threadIdx.x];
}

// All read the winner after the round's last barrier, and thread 0 overwrites it before the next round's first.
KERNEL broadcast(int* out, int rounds) {
  __shared__ int values[64];
  int last = 1;
  for (int round = 0; round < rounds; ++round) {
    values[threadIdx.x] = last + threadIdx.x;
    __syncthreads();
    if (threadIdx.x == 0) values[0] = values[63] + round;
    __syncthreads();
    last = values[0];
  }
  out[threadIdx.x] = last;
}

KERNEL rotate_in_global_memory(float* x) {
  x[blockIdx.x * 32 + threadIdx.x] = x[blockIdx.x * 32 + (threadIdx.x + 1) % 32];
}

KERNEL rotate_through_memcpy(float4* x) {
  __shared__ float4 staged[32];
  memcpy(&staged[threadIdx.x], &x[threadIdx.x], sizeof(float4));
  const float4 next = staged[(threadIdx.x + 1) % 32];
  x[threadIdx.x] = next;
}

KERNEL sum_of_pairs(half2* x) {
  __shared__ half2 sums[32];
  sums[threadIdx.x] = __hmul2(x[threadIdx.x], __float2half2_rn(1));
  for (int gap = 1; gap < 32; gap *= 2) sums[threadIdx.x] = __hadd2(sums[threadIdx.x], sums[threadIdx.x ^ gap]);
  x[threadIdx.x] = __hmax2(sums[threadIdx.x], __float2half2_rn(0));
}

// Harmless: all write the same value, and the others read what thread 0 wrote first.
KERNEL benign(const int* x, int* out) {
  __shared__ int same, first;
  same = x[blockIdx.x];
  if (threadIdx.x == 0) first = x[blockIdx.x] + 1;
  out[blockIdx.x * blockDim.x + threadIdx.x] += same + first;
}

// The two warps meet at different barriers.
KERNEL barriers_apart(int* out) {
  __shared__ int staged[64];
  if (threadIdx.x < 32) {
    staged[threadIdx.x] = threadIdx.x + 100;
    __syncthreads();
    out[threadIdx.x] = staged[threadIdx.x + 32];
  } else {
    staged[threadIdx.x] = threadIdx.x;
    __syncthreads();
    out[threadIdx.x] = staged[threadIdx.x - 32];
  }
}

// The race shows only for some data.
KERNEL racy_when_asked(float* x, int is_racy) {
  __shared__ float staged[32];
  staged[threadIdx.x] = x[threadIdx.x];
  if (!is_racy) __syncthreads();
  x[threadIdx.x] = staged[31 - threadIdx.x];
}

KERNEL shift_across_blocks(float* x) {
  if (blockIdx.x) x[blockIdx.x] = x[blockIdx.x - 1] + 1;
}

KERNEL pull_from_later_blocks(float* x) { x[blockIdx.x] = x[blockIdx.x + 1]; }

KERNEL raise_flag(int* flag) {
  if (!*flag) *flag = 1;
}

KERNEL locked(int* lock, volatile int* total) {
  if (threadIdx.x) return;
  while (atomicCAS(lock, 0, 1) != 0) {
  }
  *total = *total + 1;
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL long_loop(int* counts, int rounds) {
  for (int round = 0; round < rounds; ++round) counts[round % 64 * 32 + threadIdx.x] += 1;
}

KERNEL prints(int value) {
  printf("value %d %.1f\n", value, 0.5f * threadIdx.x);
}

KERNEL wait_for_last_block(volatile int* flag) {
  if (blockIdx.x == gridDim.x - 1) *flag = 1;
  while (!*flag) {
  }
}

KERNEL divide(const int* a, const int* b, int* quotient, long long* remainder, unsigned char* small) {
  const int at = threadIdx.x;
  const int q = a[at] / b[at];
  const long long r = (long long)a[at] * 4000000000 % b[at];
  const unsigned char s = (unsigned char)a[at] / (unsigned char)b[at];
  quotient[at] = q, remainder[at] = r, small[at] = s;
}

KERNEL wild(float* x, long long offset) { x[offset * blockIdx.x] = 1; }

KERNEL unsupported(int which, int* out) {
  if (which == 0) asm volatile("mov.u32 %0, %%laneid;"
                               : "=r"(*out));
  if (which == 1) cooperative_groups::this_grid().sync();
  if (which == 2) nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sums;
  assert(which != 3);
  if (which == 4) __trap();
  *out = 1;
}
