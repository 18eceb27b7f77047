// Tensor cores. Code for them compiles, so that the rest of its extension can run, and fails when it is reached.
#pragma once

#include "cuda.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  using element_type = std::conditional_t<std::is_same_v<T, precision::tf32>, float, T>;
  static constexpr int num_elements = 8;
  element_type x[num_elements];
  fragment(devshim::Line line = {}) { devshim::unsupported("tensor cores (wmma)", line); }
};

// No fragment can exist, so these are never reached.
template <class... Arguments>
void fill_fragment(Arguments&&...) {}
template <class... Arguments>
void load_matrix_sync(Arguments&&...) {}
template <class... Arguments>
void store_matrix_sync(Arguments&&...) {}
template <class... Arguments>
void mma_sync(Arguments&&...) {}
inline float __float_to_tf32(float value) { return value; }

}  // namespace nvcuda::wmma
