// How far a thread has got in the program, so that the one furthest behind can go first, as in a warp.
//
// The lockstep build's code lies in the order of the source, it has frame pointers, and it reports each basic block.
// A jump backwards is therefore a loop.
#pragma once

#include <array>
#include <map>
#include <tuple>

#include "launch.h"

namespace devshim {

// The same on x86-64 and on AArch64.
struct Frame {
  const Frame* caller;
  uintptr_t return_address;
};

class Position {
 public:
  // The thread is at `address`, in the function that has `frame`.
  void move_to(const Frame* frame, uintptr_t address, bool starts_basic_block) {
    if (calls_.empty() || !calls_.back().is(frame)) enter(frame);
    const uintptr_t before = marks_.back().address;
    marks_.pop_back();
    if (starts_basic_block) {
      const auto innermost_loop = [&] { return marks_.size() > calls_.back().first_mark ? &marks_.back() : nullptr; };
      Mark* loop;
      while ((loop = innermost_loop()) && (address < loop->loop_start || address > loop->address)) marks_.pop_back();
      if (address <= before && loop && loop->loop_start == address) {
        ++loop->rounds, loop->address = std::max(loop->address, before + 1);
      } else if (address <= before) {
        marks_.push_back({before + 1, 1, address});
      }
    }
    marks_.push_back({address, 0, 0});
  }

  void reset() { calls_.clear(), marks_.clear(); }

  // An address in one function. The later rounds of a loop count as being at its end, so they follow the first.
  struct Mark {
    uintptr_t address, rounds, loop_start;
    bool operator<(const Mark& other) const {
      return std::tie(address, rounds) < std::tie(other.address, other.rounds);
    }
    bool operator==(const Mark& other) const { return address == other.address && rounds == other.rounds; }
  };
  // For each function, outermost first: its loops, and then where it is.
  const std::vector<Mark>& marks() const { return marks_; }

 private:
  struct Call {
    const Frame* frame;
    uintptr_t return_address;
    size_t first_mark;
    bool is(const Frame* other) const { return frame == other && return_address == other->return_address; }
  };

  void enter(const Frame* frame) {
    // Stacks grow downwards, so these have returned.
    while (!calls_.empty() && calls_.back().frame <= frame && !calls_.back().is(frame)) {
      marks_.resize(calls_.back().first_mark);
      calls_.pop_back();
    }
    if (!calls_.empty() && calls_.back().is(frame)) return;
    if (!calls_.empty() && calls_.back().frame == frame->caller) marks_.back().address = frame->return_address;
    calls_.push_back({frame, frame->return_address, marks_.size()});
    marks_.push_back({});
  }

  std::vector<Call> calls_;
  std::vector<Mark> marks_;
};

// The threads that wait before a load or a store, grouped by position.
class Steps {
 public:
  // The lanes of each warp.
  using Group = std::array<unsigned, kMaxThreads / 32>;

  bool is_empty() const { return groups_.empty(); }

  void add(const Position& position, unsigned rank) {
    if (!latest_ || latest_->first != position.marks()) latest_ = &*groups_.try_emplace(position.marks()).first;
    latest_->second[rank / 32] |= 1u << rank % 32;
  }

  Group take_first() {
    const Group first = groups_.begin()->second;
    groups_.erase(groups_.begin());
    latest_ = nullptr;
    return first;
  }

 private:
  using Groups = std::map<std::vector<Position::Mark>, Group>;
  Groups groups_;
  Groups::value_type* latest_ = nullptr;
};

}  // namespace devshim
