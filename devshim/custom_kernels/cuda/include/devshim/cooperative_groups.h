// Cooperative groups: the grid, the block, and sets of lanes.
#pragma once

#include "cuda.h"

namespace cooperative_groups {

// Some lanes of one warp.
class coalesced_group {
 public:
  explicit coalesced_group(unsigned lanes) : lanes_(lanes) {}
  unsigned size() const { return __popc(lanes_); }
  unsigned num_threads() const { return size(); }
  unsigned thread_rank() const { return __popc(lanes_ & ((1u << devshim::lane()) - 1)); }
  unsigned lanes() const { return lanes_; }
  void sync() const { __syncwarp(lanes_); }
  int any(int vote) const { return __any_sync(lanes_, vote); }
  int all(int vote) const { return __all_sync(lanes_, vote); }
  unsigned ballot(int vote) const { return by_rank(__ballot_sync(lanes_, vote)); }
  template <class T>
  unsigned match_any(T value) const {
    return by_rank(__match_any_sync(lanes_, value));
  }
  template <class T>
  T shfl(T value, unsigned rank) const {
    return devshim::from_lane(lanes_, value, lane_of(rank % size()));
  }
  template <class T>
  T shfl_up(T value, int delta) const {
    return shfl_or_own(value, thread_rank() - delta);
  }
  template <class T>
  T shfl_down(T value, int delta) const {
    return shfl_or_own(value, thread_rank() + delta);
  }

 private:
  template <class T>
  T shfl_or_own(T value, unsigned rank) const {
    return shfl(value, rank < size() ? rank : thread_rank());
  }
  unsigned lane_of(unsigned rank) const {
    unsigned rest = lanes_;
    while (rank--) rest &= rest - 1;
    return __builtin_ctz(rest);
  }
  unsigned by_rank(unsigned by_lane) const {
    unsigned bits = 0, rank = 0;
    for (unsigned rest = lanes_; rest; rest &= rest - 1) bits |= (by_lane >> __builtin_ctz(rest) & 1) << rank++;
    return bits;
  }

  unsigned lanes_;
};

class thread_block {
 public:
  static void sync() { __syncthreads(); }
  static unsigned thread_rank() { return devshim::thread_rank(); }
  static unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
  static unsigned num_threads() { return size(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 group_dim() { return blockDim; }
  static dim3 dim_threads() { return blockDim; }
};

// A block or a part of a warp, whichever it was made from.
class thread_group {
 public:
  thread_group(thread_block) : lanes_(0) {}
  thread_group(coalesced_group lanes) : lanes_(lanes) {}
  void sync() const { lanes_.size() ? lanes_.sync() : thread_block::sync(); }
  unsigned size() const { return lanes_.size() ? lanes_.size() : thread_block::size(); }
  unsigned num_threads() const { return size(); }
  unsigned thread_rank() const { return lanes_.size() ? lanes_.thread_rank() : thread_block::thread_rank(); }

 private:
  coalesced_group lanes_;
};

inline coalesced_group own_tile(unsigned size) {
  return coalesced_group(~0u >> (32 - size) << (devshim::lane() & -size));
}

template <unsigned Size, class Parent = void>
class thread_block_tile : public coalesced_group {
  static_assert(Size <= 32, "a tile of more than one warp is not supported on the CPU");

 public:
  explicit thread_block_tile(unsigned parent_size) : coalesced_group(own_tile(Size)), parent_size_(parent_size) {}
  template <class Other>
  thread_block_tile(const thread_block_tile<Size, Other>& other) : thread_block_tile(other.meta_group_size() * Size) {}
  static constexpr unsigned size() { return Size; }
  static constexpr unsigned num_threads() { return Size; }
  unsigned meta_group_rank() const { return devshim::thread_rank() % parent_size_ / Size; }
  unsigned meta_group_size() const { return (parent_size_ + Size - 1) / Size; }
  template <class T>
  T shfl(T value, int rank) const {
    return __shfl_sync(lanes(), value, rank, Size);
  }
  template <class T>
  T shfl_up(T value, unsigned delta) const {
    return __shfl_up_sync(lanes(), value, delta, Size);
  }
  template <class T>
  T shfl_down(T value, unsigned delta) const {
    return __shfl_down_sync(lanes(), value, delta, Size);
  }
  template <class T>
  T shfl_xor(T value, unsigned flipped) const {
    return __shfl_xor_sync(lanes(), value, flipped, Size);
  }

 private:
  unsigned parent_size_;
};

class grid_group {
 public:
  static void sync(devshim::Line line = {}) {
    if (num_blocks() > 1) devshim::unsupported("grid.sync()", line);
    __syncthreads();
  }
  static bool is_valid() { return true; }
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long block_rank() {
    return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z);
  }
  static unsigned long long size() { return num_blocks() * thread_block::size(); }
  static unsigned long long num_threads() { return size(); }
  static unsigned long long thread_rank() { return block_rank() * thread_block::size() + devshim::thread_rank(); }
  static dim3 group_dim() { return gridDim; }
  static dim3 dim_blocks() { return gridDim; }
  static dim3 block_index() { return blockIdx; }
};

inline grid_group this_grid() { return {}; }
inline thread_block this_thread_block() { return {}; }
inline coalesced_group coalesced_threads(int line = __builtin_LINE()) { return coalesced_group(__activemask(line)); }

template <unsigned Size, class Parent>
thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<Size, Parent>(parent.size());
}
inline thread_group tiled_partition(const thread_group&, unsigned size, devshim::Line line = {}) {
  if (size > 32) devshim::unsupported("a tile of more than one warp", line);
  return own_tile(size);
}
template <class Label>
coalesced_group labeled_partition(const coalesced_group& group, Label label) {
  return coalesced_group(__match_any_sync(group.lanes(), label));
}
inline coalesced_group binary_partition(const coalesced_group& group, bool side) {
  return labeled_partition(group, side);
}

template <class Group>
void sync(const Group& group) {
  group.sync();
}
inline void sync(const grid_group& grid, devshim::Line line = {}) { grid.sync(line); }

#define DEVSHIM_GROUP_OPERATOR(name, formula)                      \
  template <class T>                                               \
  struct name {                                                    \
    T operator()(const T& a, const T& b) const { return formula; } \
  };
DEVSHIM_GROUP_OPERATOR(plus, a + b)
DEVSHIM_GROUP_OPERATOR(less, b < a ? b : a)
DEVSHIM_GROUP_OPERATOR(greater, a < b ? b : a)
DEVSHIM_GROUP_OPERATOR(bit_and, a& b)
DEVSHIM_GROUP_OPERATOR(bit_or, a | b)
DEVSHIM_GROUP_OPERATOR(bit_xor, a ^ b)

template <class Group, class T, class Op = plus<T>>
T inclusive_scan(const Group& group, T value, Op op = {}) {
  for (unsigned delta = 1; delta < group.size(); delta *= 2) {
    const T before = group.shfl_up(value, delta);
    if (group.thread_rank() >= delta) value = op(before, value);
  }
  return value;
}
template <class Group, class T, class Op = plus<T>>
T exclusive_scan(const Group& group, T value, Op op = {}) {
  const T before = group.shfl_up(inclusive_scan(group, value, op), 1);
  return group.thread_rank() ? before : T();
}
template <class Group, class T, class Op>
T reduce(const Group& group, T value, Op op) {
  const T of_all = group.shfl(inclusive_scan(group, value, op), group.size() - 1);
  // Threads that have returned take no part, and a block's last tile may be short.
  const coalesced_group present(__ballot_sync(group.lanes(), true));
  return present.size() == group.size() ? of_all : devshim::reduce_lanes(present.lanes(), value, op);
}

}  // namespace cooperative_groups
