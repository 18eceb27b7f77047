// CUB's algorithms for a warp and for a block. Where CUB offers several strategies for one result, there is one here.
#pragma once

namespace cub {

enum BlockLoadAlgorithm {
  BLOCK_LOAD_DIRECT,
  BLOCK_LOAD_STRIPED,
  BLOCK_LOAD_VECTORIZE,
  BLOCK_LOAD_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED
};
enum BlockStoreAlgorithm {
  BLOCK_STORE_DIRECT,
  BLOCK_STORE_STRIPED,
  BLOCK_STORE_VECTORIZE,
  BLOCK_STORE_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED
};
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };

// The base of an algorithm that shares `Count` values of type T.
template <class T, int Count>
class Collective {
 public:
  // Programs lay these end to end, so each is a multiple of 16 bytes.
  struct alignas(16) TempStorage : Uninitialized<T[Count]> {};
  Collective(TempStorage& storage) : slots(storage.Alias()) {}
  Collective() : Collective(private_storage()) {}

 protected:
  T* const slots;
  const int rank = devshim::thread_rank();

 private:
  static TempStorage& private_storage() {
    static thread_local TempStorage storage;
    return storage;
  }
};

template <class T, int X, int Items, BlockLoadAlgorithm Algorithm = BLOCK_LOAD_DIRECT, int Y = 1, int Z = 1, int = 0>
struct BlockLoad : Collective<char, 1> {
  using Collective::Collective;

  template <class Input>
  void Load(Input input, T (&items)[Items], int valid = INT_MAX) {
    for (int item = 0; item < Items; ++item) {
      const int at = Algorithm == BLOCK_LOAD_STRIPED ? item * X * Y * Z + rank : rank * Items + item;
      if (at < valid) items[item] = input[at];
    }
  }
  template <class Input, class Default>
  void Load(Input input, T (&items)[Items], int valid, Default outside) {
    for (T& item : items) item = outside;
    Load(input, items, valid);
  }
};

template <class T, int X, int Items, BlockStoreAlgorithm Algorithm = BLOCK_STORE_DIRECT, int Y = 1, int Z = 1, int = 0>
struct BlockStore : Collective<char, 1> {
  using Collective::Collective;

  template <class Output>
  void Store(Output output, T (&items)[Items], int valid = INT_MAX) {
    for (int item = 0; item < Items; ++item) {
      const int at = Algorithm == BLOCK_STORE_STRIPED ? item * X * Y * Z + rank : rank * Items + item;
      if (at < valid) output[at] = items[item];
    }
  }
};

template <class T, int X, int Items, bool = false, int Y = 1, int Z = 1, int = 0>
struct BlockExchange : Collective<T, X * Y * Z * Items> {
  using Collective<T, X * Y * Z * Items>::Collective;

  template <class U>
  void BlockedToStriped(const T (&input)[Items], U (&output)[Items]) {
    exchange(input, output, true);
  }
  template <class U>
  void StripedToBlocked(const T (&input)[Items], U (&output)[Items]) {
    exchange(input, output, false);
  }
  void BlockedToStriped(T (&items)[Items]) { BlockedToStriped(items, items); }
  void StripedToBlocked(T (&items)[Items]) { StripedToBlocked(items, items); }

 private:
  int position(int item, bool is_blocked) const {
    return is_blocked ? this->rank * Items + item : item * X * Y * Z + this->rank;
  }
  template <class U>
  void exchange(const T (&input)[Items], U (&output)[Items], bool from_blocked) {
    for (int item = 0; item < Items; ++item) this->slots[position(item, from_blocked)] = input[item];
    __syncthreads();
    for (int item = 0; item < Items; ++item) output[item] = this->slots[position(item, !from_blocked)];
    __syncthreads();
  }
};

// As in CUB, only thread 0 gets the result.
template <class T, int X, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int Y = 1, int Z = 1, int = 0>
struct BlockReduce : Collective<T, X * Y * Z> {
  using Collective<T, X * Y * Z>::Collective;

  template <class Op>
  T Reduce(T value, Op op, int valid = X * Y * Z) {
    T* const slots = this->slots;
    slots[this->rank] = value;
    __syncthreads();
    if (this->rank == 0) {
      // By pairs, since a running sum would lose more than the GPU's tree does.
      valid = CUB_MIN(valid, X * Y * Z);
      for (int gap = 1; gap < valid; gap *= 2)
        for (int at = 0; at + gap < valid; at += 2 * gap) slots[at] = op(slots[at], slots[at + gap]);
      value = slots[0];
    }
    // Programs often use the storage again at once.
    __syncthreads();
    return value;
  }
  template <int Items, class Op>
  T Reduce(T (&items)[Items], Op op) {
    T total = items[0];
    for (int item = 1; item < Items; ++item) total = op(total, items[item]);
    return Reduce(total, op);
  }
  T Sum(T value, int valid = X * Y * Z) { return Reduce(value, cub::Sum(), valid); }
  template <int Items>
  T Sum(T (&items)[Items]) {
    return Reduce(items, cub::Sum());
  }
};

// `Extra` is nothing, a T that gets the total, or a callback that turns the total into a value to start from.
template <class T, int X, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int Y = 1, int Z = 1, int = 0>
class BlockScan : public Collective<T, X * Y * Z + 1> {
  static constexpr int kThreads = X * Y * Z;
  template <class Op>
  using IfOperator = std::enable_if_t<std::is_invocable_v<Op, T, T>>;
  template <class... Extra>
  static constexpr bool kHasCallback = (std::is_invocable_v<Extra&, T> || ...);

 public:
  using Collective<T, kThreads + 1>::Collective;

  template <int Items, class Op, class... Extra>
  void InclusiveScan(T (&input)[Items], T (&output)[Items], Op op, Extra&... extra) {
    scan<true>(input, output, Items, nullptr, op, extra...);
  }
  template <class Op, class... Extra>
  void InclusiveScan(T input, T& output, Op op, Extra&... extra) {
    scan<true>(&input, &output, 1, nullptr, op, extra...);
  }
  template <int Items, class Op, class... Extra, class = IfOperator<Op>>
  void ExclusiveScan(T (&input)[Items], T (&output)[Items], T first, Op op, Extra&... extra) {
    scan<false>(input, output, Items, &first, op, extra...);
  }
  template <class Op, class... Extra, class = IfOperator<Op>>
  void ExclusiveScan(T input, T& output, T first, Op op, Extra&... extra) {
    scan<false>(&input, &output, 1, &first, op, extra...);
  }
  template <int Items, class Op, class... Extra, class = IfOperator<Op>>
  void ExclusiveScan(T (&input)[Items], T (&output)[Items], Op op, Extra&... extra) {
    scan<false>(input, output, Items, nullptr, op, extra...);
  }
  template <class Op, class... Extra, class = IfOperator<Op>>
  void ExclusiveScan(T input, T& output, Op op, Extra&... extra) {
    scan<false>(&input, &output, 1, nullptr, op, extra...);
  }

  template <class Input, class Output, class... Extra>
  void InclusiveSum(Input&& input, Output& output, Extra&... extra) {
    InclusiveScan(input, output, Sum(), extra...);
  }
  template <class Input, class Output, class... Extra>
  void ExclusiveSum(Input&& input, Output& output, Extra&... extra) {
    ExclusiveScan(input, output, T(), Sum(), extra...);
  }

 private:
  template <bool IsInclusive, class Op, class... Extra>
  void scan(const T* input, T* output, int items, const T* first, Op op, Extra&... extra) {
    T* const slots = this->slots;
    const int rank = this->rank;
    T running = input[0];
    for (int item = 1; item < items; ++item) running = op(running, input[item]);
    slots[rank] = running;
    __syncthreads();
    // Each slot gets the total of the threads before its own, and the last that of all.
    if (rank == 0) {
      // Read from there, it is known to be one number and not a vector.
      running = slots[0];
      for (int at = 1; at < kThreads; ++at) running = op(running, std::exchange(slots[at], running));
      slots[kThreads] = running;
    }
    T start;
    if constexpr (kHasCallback<Extra...>) {
      // The whole first warp calls it, and thread 0's answer counts.
      if (rank < 32) start = (extra(devshim::from_lane(devshim::kAllLanes, running, 0)), ...);
      if (rank == 0) slots[kThreads] = start;
      __syncthreads();
      start = slots[kThreads], first = &start;
    } else {
      __syncthreads();
      ((extra = slots[kThreads]), ...);
    }
    bool has_before = first || rank;
    if (has_before) running = !rank ? *first : first ? T(op(*first, slots[rank])) : slots[rank];
    for (int item = 0; item < items; ++item, has_before = true) {
      const T through = has_before ? T(op(running, input[item])) : input[item];
      output[item] = IsInclusive ? through : running;
      running = through;
    }
  }
};

template <class T, int Threads, int = 0>
struct BlockRakingLayout {
  static constexpr int SEGMENT_LENGTH = (Threads + 31) / 32;
  static constexpr int RAKING_THREADS = (Threads + SEGMENT_LENGTH - 1) / SEGMENT_LENGTH;
  static constexpr bool UNGUARDED = Threads % RAKING_THREADS == 0;
  using TempStorage = typename Collective<T, RAKING_THREADS * SEGMENT_LENGTH>::TempStorage;
  static T* PlacementPtr(TempStorage& storage, unsigned rank) { return storage.Alias() + rank; }
  static T* RakingPtr(TempStorage& storage, unsigned rank) { return storage.Alias() + rank * SEGMENT_LENGTH; }
};

template <class T, int Width = 32, int = 0>
struct WarpScan : Collective<char, 1> {
  using Collective::Collective;

  T Broadcast(T value, unsigned source) { return devshim::from_lane(lanes, value, __builtin_ctz(lanes) + source); }
  template <class Op, class... Total>
  void InclusiveScan(T input, T& output, Op op, Total&... total) {
    for (int delta = 1; delta < Width; delta *= 2) {
      const T before = ShuffleUp<Width>(input, delta, 0, lanes);
      if (lane >= delta) input = op(before, input);
    }
    output = input;
    ((total = Broadcast(input, Width - 1)), ...);
  }
  template <class Op, class... Total>
  void ExclusiveScan(T input, T& output, T first, Op op, Total&... total) {
    InclusiveScan(input, input, op, total...);
    const T before = ShuffleUp<Width>(input, 1, 0, lanes);
    output = lane ? T(op(first, before)) : first;
  }
  template <class... Total>
  void InclusiveSum(T input, T& output, Total&... total) {
    InclusiveScan(input, output, Sum(), total...);
  }
  template <class... Total>
  void ExclusiveSum(T input, T& output, Total&... total) {
    ExclusiveScan(input, output, T(), Sum(), total...);
  }

 private:
  const int lane = LaneId() % Width;
  const unsigned lanes = WarpMask<Width>(LaneId() / Width);
};

// As in CUB, only lane 0 gets the result.
template <class T, int Width = 32, int = 0>
struct WarpReduce : Collective<char, 1> {
  using Collective::Collective;

  template <class Op>
  T Reduce(T value, Op op, int valid = Width) {
    for (int delta = 1; delta < Width; delta *= 2) {
      const T after = ShuffleDown<Width>(value, delta, Width - 1, WarpMask<Width>(LaneId() / Width));
      if (int(LaneId() % Width) + delta < valid) value = op(value, after);
    }
    return value;
  }
  T Sum(T value, int valid = Width) { return Reduce(value, cub::Sum(), valid); }
};

}  // namespace cub
