#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/cub.cuh>

#define KERNEL extern "C" __global__ void

namespace cg = cooperative_groups;
constexpr unsigned ALL = 0xffffffff;

__device__ int global_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL coordinates(int* out) {
  const int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  // Each thread has its own copy of an argument.
  out += 6 * (block * blockDim.x * blockDim.y * blockDim.z + thread);
  __syncthreads();
  for (const unsigned each : {blockIdx.z, blockIdx.y, blockIdx.x, threadIdx.z, threadIdx.y, threadIdx.x}) *out++ = each;
}

KERNEL matmul(const float* __restrict__ a, const float* __restrict__ b, float* c, int m, int n, int k) {
  __shared__ float left[16][17], right[16][17];
  const int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  float sum = 0;
  for (int done = 0; done < k; done += 16) {
    left[threadIdx.y][threadIdx.x] = row < m && done + threadIdx.x < k ? a[row * k + done + threadIdx.x] : 0;
    right[threadIdx.y][threadIdx.x] = column < n && done + threadIdx.y < k ? b[(done + threadIdx.y) * n + column] : 0;
    __syncthreads();
#pragma unroll
    for (int at = 0; at < 16; ++at) sum += left[threadIdx.y][at] * right[at][threadIdx.x];
    __syncthreads();
  }
  if (row < m && column < n) c[row * n + column] = sum;
}

extern __shared__ int outer_buffer[];

KERNEL reverse(float* x) {
  extern __shared__ __align__(16) unsigned char bytes[];
  struct Staging {
    float values[1024];
  };
  reinterpret_cast<Staging&>(bytes).values[threadIdx.x] = x[global_index()];
  __syncthreads();
  x[global_index()] = __int_as_float(outer_buffer[blockDim.x - 1 - threadIdx.x]);
}

KERNEL votes(const int* x, int* out, int n) {
  if (threadIdx.x >= n) return;
  const int count = __syncthreads_count(x[threadIdx.x]), any = __syncthreads_or(x[threadIdx.x]);
  out[threadIdx.x] = 100 * count + 10 * any + __syncthreads_and(x[threadIdx.x] || threadIdx.x < n);
}

KERNEL shuffles(const double* x, double* out, int width) {
  const double value = x[global_index()];
  out += 4 * global_index();
  out[0] = __shfl_sync(ALL, value, 3, width);
  out[1] = __shfl_up_sync(ALL, value, 2, width);
  out[2] = __shfl_down_sync(ALL, value, 3, width);
  out[3] = __shfl_xor_sync(ALL, value, 1, width);
}

KERNEL divergent(const int* x, int* out) {
  const int value = x[threadIdx.x];
  const unsigned odd = __ballot_sync(ALL, value & 1);
  out += 3 * threadIdx.x;
  if (value & 1) {
    out[0] = __reduce_add_sync(odd, value);
    out[1] = __popc(__activemask());
  } else {
    out[0] = __reduce_max_sync(~odd, value);
    out[1] = __popc(__activemask());
  }
  out[2] = __popc(__match_any_sync(ALL, value));
}

KERNEL atomics(const float* x, int n, float* sum, double* wide_sum, int* counts, int* largest, __half* halves) {
  __shared__ int bins[8];
  if (threadIdx.x < 8) bins[threadIdx.x] = 0;
  __syncthreads();
  for (int at = global_index(); at < n; at += gridDim.x * blockDim.x) {
    atomicAdd(sum, x[at]);
    atomicAdd(wide_sum, x[at]);
    atomicAdd(&bins[int(x[at] * 8)], 1);
    int seen = *largest, expected;
    do {
      expected = seen;
      seen = atomicCAS(largest, expected, __float_as_int(fmaxf(x[at], __int_as_float(expected))));
    } while (seen != expected);
    if (at < 2000) atomicAdd(halves + at % 2, __float2half(1));
  }
  __syncthreads();
  if (threadIdx.x < 8) atomicAdd(counts + threadIdx.x, bins[threadIdx.x]);
}

KERNEL handshake(int* flag, int* out) {
  if (threadIdx.x == 0) {
    while (atomicAdd(flag, 0) == 0) {
    }
    *out = atomicAdd(flag, 0);
  }
  if (threadIdx.x == 40) atomicExch(flag, 7);
}

KERNEL narrow(const float* x, half* to_half, nv_bfloat16* to_brain, float* back, half2* pairs, __nv_bfloat162* brains) {
  const int at = global_index();
  to_half[at] = __float2half(x[at]);
  to_brain[at] = __float2bfloat16_rn(x[at]);
  back[at] = __half2float(to_half[at]);
  pairs[at] = __hfma2(pairs[at], __float2half2_rn(3), pairs[at]) - __floats2half2_rn(1, 2);
  brains[at] *= make_bfloat162(__hneg(brains[at].y), brains[at].x + brains[at].y);
}

KERNEL vectors(const float4* x, float3* y, uchar4* z) {
  static_assert(alignof(float4) == 16 && sizeof(float3) == 12 && alignof(float2) == 8 && alignof(uchar4) == 4);
  const float4 v = __ldg(x + threadIdx.x);
  y[threadIdx.x] = make_float3(rsqrtf(fabsf(v.x)), __expf(v.y), max(v.z, min(v.w, 0.0)));
  z[threadIdx.x] = make_uchar4(__float2uint_rn(v.x * 10), __clz(threadIdx.x), __ffs(threadIdx.x), __brev(threadIdx.x) >> 24);
}

KERNEL groups(const float* x, float* out) {
  const auto block = cg::this_thread_block();
  const cg::thread_block_tile<8> tile = cg::tiled_partition<8>(block);
  const auto rank = cg::this_grid().thread_rank();
  out[4 * rank] = cg::reduce(tile, x[rank], cg::plus<float>());
  out[4 * rank + 1] = cg::exclusive_scan(tile, x[rank]);
  out[4 * rank + 2] = 100 * tile.meta_group_rank() + tile.thread_rank();
  block.sync();
  if (x[rank] > 0) out[4 * rank + 3] = cg::coalesced_threads().thread_rank() + 1;
}

struct RunningTotal {
  float total = 0;
  __device__ float operator()(float added) {
    const float before = total;
    total += added;
    return before;
  }
};

KERNEL cub_scan(const float* x, float* through, float* before, int n) {
  using Load = cub::BlockLoad<float, 96, 3, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Store = cub::BlockStore<float, 96, 3, cub::BLOCK_STORE_WARP_TRANSPOSE>;
  using Scan = cub::BlockScan<float, 96>;
  __shared__ union {
    typename Load::TempStorage load;
    typename Store::TempStorage store;
    typename Scan::TempStorage scan;
  } storage;
  RunningTotal running;
  for (int done = 0; done < n; done += 288) {
    float items[3], earlier[3], total;
    Load(storage.load).Load(x + blockIdx.x * n + done, items, n - done, 0.f);
    __syncthreads();
    Scan(storage.scan).ExclusiveSum(items, earlier, total);
    __syncthreads();
    Scan(storage.scan).InclusiveSum(items, items, running);
    __syncthreads();
    Store(storage.store).Store(through + blockIdx.x * n + done, items, n - done);
    Store(storage.store).Store(before + blockIdx.x * n + done, earlier, n - done);
  }
}

KERNEL cub_reduce(const float* x, float* out, float* striped) {
  using Pair = cub::KeyValuePair<int, float>;
  __shared__ cub::BlockReduce<float, 64>::TempStorage sums;
  __shared__ cub::BlockReduce<Pair, 64>::TempStorage pairs;
  __shared__ cub::WarpReduce<float>::TempStorage warps[2];
  __shared__ cub::WarpScan<float, 16>::TempStorage scans[4];
  float items[2] = {x[2 * threadIdx.x], x[2 * threadIdx.x + 1]}, scanned;
  const float sum = cub::BlockReduce<float, 64>(sums).Sum(items);
  const Pair best = cub::BlockReduce<Pair, 64>(pairs).Reduce(Pair(threadIdx.x, x[threadIdx.x]), cub::ArgMax(), 50);
  const float in_warp = cub::WarpReduce<float>(warps[threadIdx.x / 32]).Sum(x[threadIdx.x]);
  cub::WarpScan<float, 16>(scans[threadIdx.x / 16]).InclusiveSum(x[threadIdx.x], scanned);
  if (threadIdx.x == 0) out[0] = sum, out[1] = best.key;
  if (threadIdx.x == 32) out[2] = in_warp;
  if (threadIdx.x == 20) out[3] = scanned;
  cub::BlockExchange<float, 64, 2>().BlockedToStriped(items);
  striped[2 * threadIdx.x] = items[0], striped[2 * threadIdx.x + 1] = items[1];
}

__device__ int launches = 0, last_argument;
__constant__ float weights[2] = {2, 3};

KERNEL counted(float* out, int argument) {
  *out = weights[1] * ++launches + last_argument;
  last_argument = argument;
}

KERNEL architecture(int* out) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
  *out = 1;
#endif
}
