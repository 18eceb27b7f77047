// CUB's algorithms for the whole device, which are plain host code here.
#pragma once

#include <iterator>
#include <numeric>
#include <vector>

namespace cub {

template <class T>
struct DoubleBuffer {
  T* d_buffers[2] = {};
  int selector = 0;
  DoubleBuffer() = default;
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

namespace on_host {

template <class Iterator>
using Value = typename std::iterator_traits<Iterator>::value_type;

// A call without storage only asks how much is needed.
template <class Work>
cudaError_t run(void* storage, size_t& bytes, Work work) {
  if (storage)
    devshim::enqueue(work);
  else
    bytes = 1;
  return cudaSuccess;
}

// By halves, since a running sum would lose more than the GPU's tree does.
template <class T, class Input, class Op>
T reduce(Input input, size_t count, Op op) {
  return count == 1 ? T(*input)
                    : T(op(reduce<T>(input, count / 2, op), reduce<T>(input + count / 2, count - count / 2, op)));
}

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, float>, double, T>;

// Unsigned integers in the order of the keys.
template <class Key>
uint64_t ordered_bits(Key key) {
  using Bits = devshim::Word<sizeof(Key)>;
  constexpr Bits sign = Bits(1) << (8 * sizeof(Key) - 1);
  const Bits bits = devshim::bit_cast<Bits>(key);
  if constexpr (std::is_unsigned_v<Key>)
    return bits;
  else if constexpr (std::is_integral_v<Key>)
    return Bits(bits ^ sign);
  else
    return bits > sign ? Bits(~bits) : Bits(bits | sign);
}

template <class Key, class Item>
void radix_sort(const Key* keys, Key* sorted_keys, const Item* items, Item* sorted_items, size_t count, int first_bit,
                int end_bit, bool descends) {
  constexpr int kDigitBits = 11;
  std::vector<std::pair<uint64_t, size_t>> order(count), next(count);
  for (size_t at = 0; at < count; ++at) order[at] = {descends ? ~ordered_bits(keys[at]) : ordered_bits(keys[at]), at};
  for (int bit = first_bit; bit < end_bit; bit += kDigitBits) {
    const uint64_t mask = (1u << std::min(kDigitBits, end_bit - bit)) - 1;
    std::vector<size_t> starts(mask + 2);
    for (const auto& each : order) ++starts[(each.first >> bit & mask) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const auto& each : order) next[starts[each.first >> bit & mask]++] = each;
    order.swap(next);
  }
  const auto permute = [&](const auto* from, auto* to) {
    const std::vector<Value<decltype(to)>> copy(from, from + count);
    for (size_t at = 0; at < count; ++at) to[at] = copy[order[at].second];
  };
  permute(keys, sorted_keys);
  if (items) permute(items, sorted_items);
}

}  // namespace on_host

struct DeviceRadixSort {
#define DEVSHIM_SORTS(Order, descends)                                                                               \
  template <class Key, class Item>                                                                                   \
  static cudaError_t SortPairs##Order(void* storage, size_t& bytes, const Key* keys, Key* sorted_keys,               \
                                      const Item* items, Item* sorted_items, size_t count, int first_bit = 0,        \
                                      int end_bit = 8 * sizeof(Key), cudaStream_t = nullptr, bool = false) {         \
    return on_host::run(storage, bytes, [=] {                                                                        \
      on_host::radix_sort(keys, sorted_keys, items, sorted_items, count, first_bit, end_bit, descends);              \
    });                                                                                                              \
  }                                                                                                                  \
  template <class Key, class... Rest>                                                                                \
  static cudaError_t SortKeys##Order(void* storage, size_t& bytes, const Key* keys, Key* sorted_keys, size_t count,  \
                                     int first_bit = 0, int end_bit = 8 * sizeof(Key), Rest...) {                    \
    return SortPairs##Order<Key, char>(storage, bytes, keys, sorted_keys, nullptr, nullptr, count, first_bit,        \
                                       end_bit);                                                                     \
  }                                                                                                                  \
  template <class Key, class Item, class... Rest>                                                                    \
  static cudaError_t SortPairs##Order(void* storage, size_t& bytes, DoubleBuffer<Key>& keys,                         \
                                      DoubleBuffer<Item>& items, size_t count, int first_bit = 0,                    \
                                      int end_bit = 8 * sizeof(Key), Rest...) {                                      \
    return SortPairs##Order(storage, bytes, keys.Current(), keys.Current(), items.Current(), items.Current(), count, \
                            first_bit, end_bit);                                                                     \
  }                                                                                                                  \
  template <class Key, class... Rest>                                                                                \
  static cudaError_t SortKeys##Order(void* storage, size_t& bytes, DoubleBuffer<Key>& keys, size_t count,            \
                                     int first_bit = 0, int end_bit = 8 * sizeof(Key), Rest...) {                    \
    return SortKeys##Order(storage, bytes, keys.Current(), keys.Current(), count, first_bit, end_bit);               \
  }
  DEVSHIM_SORTS(, false)
  DEVSHIM_SORTS(Descending, true)
};

struct DeviceScan {
  template <class Input, class Output, class Op>
  static cudaError_t InclusiveScan(void* storage, size_t& bytes, Input input, Output output, Op op, size_t count,
                                   cudaStream_t = nullptr) {
    return on_host::run(storage, bytes, [=] { std::partial_sum(input, input + count, output, op); });
  }
  template <class Input, class Output, class Op, class T>
  static cudaError_t ExclusiveScan(void* storage, size_t& bytes, Input input, Output output, Op op, T first,
                                   size_t count, cudaStream_t = nullptr) {
    return on_host::run(storage, bytes, [=]() mutable {
      using Total = std::decay_t<decltype(op(first, *input))>;
      Total running = first;
      for (size_t at = 0; at < count; ++at) output[at] = std::exchange(running, op(running, input[at]));
    });
  }
  template <class Input, class Output>
  static cudaError_t InclusiveSum(void* storage, size_t& bytes, Input input, Output output, size_t count,
                                  cudaStream_t = nullptr, bool = false) {
    return on_host::run(storage, bytes, [=] {
      decltype(on_host::Accumulator<on_host::Value<Input>>() + *input) running{};
      for (size_t at = 0; at < count; ++at) output[at] = running = running + input[at];
    });
  }
  template <class Input, class Output>
  static cudaError_t ExclusiveSum(void* storage, size_t& bytes, Input input, Output output, size_t count,
                                  cudaStream_t = nullptr, bool = false) {
    return ExclusiveScan(storage, bytes, input, output, Sum(), on_host::Accumulator<on_host::Value<Input>>(), count);
  }
};

struct DeviceReduce {
  template <class Input, class Output, class Op, class T>
  static cudaError_t Reduce(void* storage, size_t& bytes, Input input, Output output, size_t count, Op op, T first,
                            cudaStream_t = nullptr) {
    return on_host::run(storage, bytes, [=]() mutable {
      using Total = std::decay_t<decltype(op(first, *input))>;
      *output = count ? op(first, on_host::reduce<Total>(input, count, op)) : Total(first);
    });
  }
  template <class Input, class Output>
  static cudaError_t Sum(void* storage, size_t& bytes, Input input, Output output, size_t count,
                         cudaStream_t = nullptr) {
    return Reduce(storage, bytes, input, output, count, cub::Sum(), on_host::Value<Output>());
  }
  template <class Input, class Output>
  static cudaError_t Max(void* storage, size_t& bytes, Input input, Output output, size_t count,
                         cudaStream_t = nullptr) {
    return Reduce(storage, bytes, input, output, count, cub::Max(),
                  std::numeric_limits<on_host::Value<Input>>::lowest());
  }
  template <class Input, class Output>
  static cudaError_t Min(void* storage, size_t& bytes, Input input, Output output, size_t count,
                         cudaStream_t = nullptr) {
    return Reduce(storage, bytes, input, output, count, cub::Min(), std::numeric_limits<on_host::Value<Input>>::max());
  }
};

struct DeviceSelect {
  template <class Input, class Flags, class Output, class Count>
  static cudaError_t Flagged(void* storage, size_t& bytes, Input input, Flags flags, Output output, Count selected,
                             size_t count, cudaStream_t = nullptr) {
    return on_host::run(storage, bytes, [=] {
      size_t kept = 0;
      for (size_t at = 0; at < count; ++at)
        if (flags[at]) output[kept++] = input[at];
      *selected = kept;
    });
  }
  template <class Input, class Output, class Count, class Test>
  static cudaError_t If(void* storage, size_t& bytes, Input input, Output output, Count selected, size_t count,
                        Test test, cudaStream_t = nullptr) {
    return on_host::run(storage, bytes, [=] { *selected = std::copy_if(input, input + count, output, test) - output; });
  }
  template <class Input, class Output, class Count>
  static cudaError_t Unique(void* storage, size_t& bytes, Input input, Output output, Count selected, size_t count,
                            cudaStream_t = nullptr) {
    return on_host::run(storage, bytes, [=] { *selected = std::unique_copy(input, input + count, output) - output; });
  }
};

}  // namespace cub
