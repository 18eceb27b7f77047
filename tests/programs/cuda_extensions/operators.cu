#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>
#include <cuda_runtime.h>
#include <torch/extension.h>

#include <ATen/cuda/Atomic.cuh>
#include <ATen/native/cuda/block_reduce.cuh>
#include <cub/cub.cuh>

#define CHECK_INPUT(x) TORCH_CHECK(x.is_cuda() && x.is_contiguous(), #x " must be a contiguous CUDA tensor")

template <class T>
using Matrix = torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits>;

template <class T>
__global__ void scaled_square_kernel(const Matrix<T> x, const T* __restrict__ weight, Matrix<T> y) {
  for (int column = threadIdx.x; column < x.size(1); column += blockDim.x) {
    y[blockIdx.x][column] = x[blockIdx.x][column] * x[blockIdx.x][column] * weight[column];
  }
}

template <class T>
__global__ void gradient_kernel(const T* upstream, const T* x, const T* weight, T* dx, T* dweight, int columns) {
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    const int at = blockIdx.x * columns + column;
    dx[at] = upstream[at] * x[at] * weight[column] * T(2);
    gpuAtomicAdd(dweight + column, T(upstream[at] * x[at] * x[at]));
  }
}

torch::Tensor forward(torch::Tensor x, torch::Tensor weight) {
  CHECK_INPUT(x);
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto y = torch::empty(x.sizes(), x.options().device(torch::kCUDA));
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.type(), "forward", [&] {
    scaled_square_kernel<<<x.size(0), 32, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>(), weight.data_ptr<scalar_t>(),
        y.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>());
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}

std::vector<torch::Tensor> backward(torch::Tensor upstream, torch::Tensor x, torch::Tensor weight) {
  auto dx = torch::empty_like(x), dweight = torch::zeros_like(weight);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "backward", [&] {
    gradient_kernel<scalar_t><<<x.size(0), 32>>>(upstream.data_ptr<scalar_t>(), x.data_ptr<scalar_t>(),
                                                 weight.data_ptr<scalar_t>(), dx.data_ptr<scalar_t>(),
                                                 dweight.data_ptr<scalar_t>(), x.size(1));
  });
  return {dx, dweight};
}

__constant__ float offset;

__global__ void shift_kernel(float* x, float factor) { x[threadIdx.x] = x[threadIdx.x] * factor + offset; }

void shift(torch::Tensor x, double by) {
  float value = by, factor = 2, *address = x.data_ptr<float>();
  C10_CUDA_CHECK(cudaMemcpyToSymbol(offset, &value, sizeof(value)));
  void* arguments[] = {&address, &factor};
  C10_CUDA_CHECK(cudaLaunchKernel((void*)shift_kernel, 1, x.numel(), arguments, 0, nullptr));
}

// Sorts by the keys' low bits, and then sums the values in that order.
std::vector<torch::Tensor> sort_and_scan(torch::Tensor keys, torch::Tensor values, int64_t bits) {
  auto sorted_keys = torch::empty_like(keys), sorted = torch::empty_like(values), sums = torch::empty_like(values);
  size_t bytes = 0;
  void* scratch = nullptr;
  for (int pass = 0; pass < 2; ++pass) {
    cub::DeviceRadixSort::SortPairs(scratch, bytes, keys.data_ptr<int64_t>(), sorted_keys.data_ptr<int64_t>(),
                                    values.data_ptr<double>(), sorted.data_ptr<double>(), keys.numel(), 0, bits);
    if (!scratch) cudaMalloc(&scratch, bytes);
  }
  cub::DeviceScan::InclusiveSum(scratch, bytes, sorted.data_ptr<double>(), sums.data_ptr<double>(), keys.numel());
  cudaFree(scratch);
  return {sorted_keys, sums};
}

__global__ void total_kernel(float* x) {
  __shared__ float scratch[32];
  x[threadIdx.x] = at::native::cuda_utils::BlockReduceSum(x[threadIdx.x], scratch);
}

void total(torch::Tensor x) { total_kernel<<<1, x.numel()>>>(x.data_ptr<float>()); }

__global__ void increment_kernel(float* x) { x[threadIdx.x] += 1; }

void increment(torch::Tensor x) { increment_kernel<<<1, x.numel()>>>(x.data_ptr<float>()); }

TORCH_LIBRARY(own, library) {
  library.def("forward(Tensor x, Tensor weight) -> Tensor");
  library.def("backward", backward);
  library.def("increment(Tensor x) -> ()");
  library.def("inferred_increment", increment);
  library.def("total", total);
  library.def("shift", shift);
  library.def("sort_and_scan", sort_and_scan);
}

TORCH_LIBRARY_IMPL(own, CUDA, library) {
  library.impl("forward", forward);
  library.impl("increment", increment);
}
