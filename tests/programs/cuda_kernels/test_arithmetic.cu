#define KERNEL extern "C" __global__ void

KERNEL convert(const float* x, long long* out) {
  const int at = blockIdx.x;
  out[5 * at] = int(x[5 * at]);
  out[5 * at + 1] = unsigned(x[5 * at + 1]);
  out[5 * at + 2] = (unsigned char)x[5 * at + 2];
  out[5 * at + 3] = (long long)x[5 * at + 3];
  out[5 * at + 4] = (unsigned long long)x[5 * at + 4];
}

KERNEL shift(const int* counts, long long* out) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x, by = counts[at];
  out[4 * at] = 1u << by;
  out[4 * at + 1] = ~0u >> by;
  out[4 * at + 2] = -8 >> by;
  out[4 * at + 3] = 1ll << by;
}

KERNEL exponentials(const float* x, float* out) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  out[2 * at] = expf(x[at]), out[2 * at + 1] = exp2f(x[at]);
}

// The index wraps around in the middle of the block, so `x` is not read in even steps.
KERNEL wrapping_index(const char* x, unsigned start, char* out) {
  const unsigned at = start + threadIdx.x;
  if (at < 1000) out[threadIdx.x] = x[at];
}

// A pointer to a local array is kept in memory.
KERNEL pointers_to_locals(const int* x, int* out) {
  int even[4], odd[4];
  int* const both[] = {even, odd, out + 64 + 4 * threadIdx.x};
  for (int at = 0; at < 12; ++at) both[x[at] % 3][at / 3] = x[at] * threadIdx.x;
  out[threadIdx.x] = even[x[1]] - odd[x[2]];
}

KERNEL add_to_one(const float* x, float* single, double* wide) {
  const float value = x[blockIdx.x * blockDim.x + threadIdx.x];
  if (value > 0) atomicAdd(single, value), atomicAdd(wide, value);
}

struct Table {
  int values[40];
};

KERNEL indexed_argument(Table table, int* out, int change) {
  if (change) table.values[threadIdx.x] = -1;
  out[threadIdx.x] = table.values[39 - threadIdx.x] + table.values[threadIdx.x];
}

KERNEL constant_argument(int* out, Table table) { out[threadIdx.x] = table.values[39 - threadIdx.x]; }

KERNEL largest(const float* x, int* bits) {
  const float value = x[blockIdx.x * blockDim.x + threadIdx.x];
  int old = *bits, assumed;
  do {
    assumed = old;
    old = atomicCAS(bits, assumed, __float_as_int(fmaxf(value, __int_as_float(assumed))));
  } while (old != assumed);
}

KERNEL library_functions(const float* x, double* out) {
  const float value = x[threadIdx.x];
  out += 6 * threadIdx.x;
  out[0] = tanhf(value), out[1] = powf(fabsf(value), value), out[2] = erff(value), out[3] = erfcf(value);
  out[4] = log(fabs(double(value))), out[5] = atan2(double(value), 0.5);
}

KERNEL constants(float* single, double* wide) {
  single += 4 * threadIdx.x;
  single[0] = 2.7f, single[1] = -INFINITY, single[2] = 1e-42f, single[int(single[3] * 1.5f) + 3] = -0.f;
  wide[threadIdx.x] = 0.1;
}
