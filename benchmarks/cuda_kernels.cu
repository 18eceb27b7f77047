// The kernels of cuda_kernels.py, written as they would be for a GPU.
#include <cuda_bf16.h>

#define KERNEL extern "C" __global__ void

KERNEL bias_leaky_relu(const float* x, const float* bias, float* y, int plane, int channels, int n) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= n) return;
  const float value = x[at] + bias[at / plane % channels];
  y[at] = 1.4f * (value > 0 ? value : 0.2f * value);
}

KERNEL rotary(const __nv_bfloat162* x, const float* cos, const float* sin, __nv_bfloat162* y, int pairs) {
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    const int at = blockIdx.x * pairs + pair;
    const float2 value = __bfloat1622float2(x[at]);
    y[at] = __floats2bfloat162_rn(value.x * cos[at] - value.y * sin[at], value.x * sin[at] + value.y * cos[at]);
  }
}

template <class Combine>
__device__ float over_block(float value, Combine combine) {
  __shared__ float of_warp[32];
  for (int gap = 16; gap; gap /= 2) value = combine(value, __shfl_xor_sync(~0u, value, gap));
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

KERNEL rms_norm(const __nv_bfloat16* x, const __nv_bfloat16* weight, __nv_bfloat16* y, int n) {
  x += blockIdx.x * n, y += blockIdx.x * n;
  float sum = 0;
  for (int at = threadIdx.x; at < n; at += blockDim.x) sum += __bfloat162float(x[at]) * __bfloat162float(x[at]);
  const float scale = rsqrtf(over_block(sum, [](float a, float b) { return a + b; }) / n + 1e-6f);
  for (int at = threadIdx.x; at < n; at += blockDim.x) {
    y[at] = __float2bfloat16(__bfloat162float(x[at]) * scale * __bfloat162float(weight[at]));
  }
}

KERNEL softmax(const float* x, float* y, int n) {
  x += blockIdx.x * n, y += blockIdx.x * n;
  float largest = -INFINITY, sum = 0;
  for (int at = threadIdx.x; at < n; at += blockDim.x) largest = fmaxf(largest, x[at]);
  largest = over_block(largest, [](float a, float b) { return fmaxf(a, b); });
  for (int at = threadIdx.x; at < n; at += blockDim.x) sum += y[at] = __expf(x[at] - largest);
  sum = over_block(sum, [](float a, float b) { return a + b; });
  for (int at = threadIdx.x; at < n; at += blockDim.x) y[at] /= sum;
}

KERNEL causal_conv(const float* x, const float* weight, float* y, int channels, int length) {
  x += blockIdx.x * length, y += blockIdx.x * length, weight += blockIdx.x % channels * 4;
  for (int at = threadIdx.x; at < length; at += blockDim.x) {
    float sum = 0;
    for (int tap = 0; tap < 4; ++tap) sum += at + tap >= 3 ? weight[tap] * x[at + tap - 3] : 0;
    y[at] = sum;
  }
}

KERNEL recurrence(const float* decay, const float* x, float* y, int length, int channels) {
  const int channel = blockIdx.x * blockDim.x + threadIdx.x;
  float state = 0;
  for (int step = 0; step < length; ++step) {
    const int at = (blockIdx.y * length + step) * channels + channel;
    y[at] = state = state * expf(-expf(decay[at])) + x[at];
  }
}

KERNEL nearest(const float3* from, const float3* to, float* distances, int n) {
  __shared__ float3 tile[256];
  const float3 mine = from[blockIdx.x * 256 + threadIdx.x];
  float best = INFINITY;
  for (int start = 0; start < n; start += 256) {
    tile[threadIdx.x] = to[start + threadIdx.x];
    __syncthreads();
    for (int at = 0; at < 256; ++at) {
      const float x = tile[at].x - mine.x, y = tile[at].y - mine.y, z = tile[at].z - mine.z;
      best = fminf(best, x * x + y * y + z * z);
    }
    __syncthreads();
  }
  distances[blockIdx.x * 256 + threadIdx.x] = sqrtf(best);
}

// The points lie inside the image, from -1 to 1.
KERNEL sample(const float* image, const float2* points, float* y, int side, int n) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  const float column = (points[at].x + 1) / 2 * (side - 1), row = (points[at].y + 1) / 2 * (side - 1);
  const int left = min(int(column), side - 2), top = min(int(row), side - 2);
  const float right = column - left, down = row - top, *corner = image + (blockIdx.y * side + top) * side + left;
  y[blockIdx.y * n + at] = (1 - down) * ((1 - right) * corner[0] + right * corner[1]) +
                           down * ((1 - right) * corner[side] + right * corner[side + 1]);
}

KERNEL scatter_max(const int* x, const long long* rows, int* y) {
  atomicMax(&y[rows[blockIdx.x] * blockDim.x + threadIdx.x], x[blockIdx.x * blockDim.x + threadIdx.x]);
}

KERNEL matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float left[16][16], right[16][16];
  const int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  float sum = 0;
  for (int start = 0; start < n; start += 16) {
    left[threadIdx.y][threadIdx.x] = a[row * n + start + threadIdx.x];
    right[threadIdx.y][threadIdx.x] = b[(start + threadIdx.y) * n + column];
    __syncthreads();
    for (int at = 0; at < 16; ++at) sum += left[threadIdx.y][at] * right[at][threadIdx.x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}
