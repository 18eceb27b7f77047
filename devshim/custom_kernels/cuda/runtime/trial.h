// Watches the loads and stores of blocks that run in lockstep, and works out whether taking turns would change a value.
#pragma once

#include <cstring>
#include <unordered_map>

#include "block.h"

namespace devshim {

struct Access {
  char* address;
  size_t size;
  uintptr_t instruction;
  bool is_shared, is_atomic;
};

class Trial {
 public:
  explicit Trial(Races& races) : races_(races) {}

  Journal journal;
  size_t accesses = 0;
  // Counts from 1.
  unsigned block = 0;
  // The kernel has atomics, fences or volatile accesses on global memory, so its blocks may talk on purpose.
  bool synchronizes = false;
  // Values that one block wrote and a later one read, other than to update them.
  size_t foreign_reads = 0;

  void read(const Access& access) {
    visit(access, [&](Cell& cell, const Turn& turn) {
      for (const Order order : {kRising, kFalling}) {
        // In turns, the write would not have happened yet.
        if (cell.written_in == interval() && cell.writer[order] > turn[order]) found(order, access);
        cell.reader[order] = cell.read_in == interval() ? std::max(cell.reader[order], turn[order]) : turn[order];
      }
      cell.read_in = interval();
      if (access.is_shared) return;
      if (cell.writing_block && cell.writing_block != block && !std::exchange(cell.is_foreign, true)) ++foreign_reads;
      if (!cell.first_reading_block) cell.first_reading_block = block;
    });
  }

  // To be called after the store. `before` has the old bytes.
  void wrote(const Access& access, const char* before) {
    visit(access, [&](Cell& cell, const Turn& turn, size_t at, size_t size) {
      const bool is_rewritten = cell.written_in == interval();
      if (!memcmp(before + at, access.address + at, size)) {
        // Whichever of two threads with the same value goes first will do.
        for (const Order order : {kRising, kFalling}) cell.writer[order] = std::min(cell.writer[order], turn[order]);
        return;
      }
      const bool both_are_atomic = is_rewritten && access.is_atomic && cell.is_atomic;
      // A GPU does not say which lane of one store wins, nor which warp's store to global memory does.
      const bool has_a_winner = is_rewritten && !both_are_atomic && cell.instruction != access.instruction &&
                                (access.is_shared || warp_of(cell.writer[kRising]) == warp_of(turn[kRising]));
      for (const Order order : {kRising, kFalling}) {
        // In turns, that thread would have read the new value, or would have written last.
        if (cell.read_in == interval() && cell.reader[order] > turn[order]) found(order, access);
        if (has_a_winner && cell.writer[order] > turn[order]) found(order, access);
        cell.writer[order] = both_are_atomic ? std::max(cell.writer[order], turn[order]) : turn[order];
      }
      cell.written_in = interval(), cell.instruction = access.instruction, cell.is_atomic = access.is_atomic;
      if (access.is_shared) return;
      if (std::exchange(cell.is_foreign, false)) --foreign_reads;
      if (cell.first_reading_block && cell.first_reading_block != block) is_read_before_written = true;
      cell.writing_block = block;
    });
  }

  // A block wrote what an earlier one had read, which only blocks that run in order reproduce.
  bool is_read_before_written = false;

 private:
  static constexpr size_t kMaxCells = 1 << 18;

  // When a thread would run, in each order: by warp, then by that warp's exchanges, then by lane.
  using Turn = std::array<uint64_t, 2>;
  static uint64_t warp_of(uint64_t turn) { return turn >> 40; }

  // What is known of up to four bytes.
  struct Cell {
    uint64_t written_in, read_in;
    // The turns of the writer, and of the last reader, between two barriers.
    Turn writer, reader;
    uintptr_t instruction;
    unsigned writing_block, first_reading_block;
    bool is_atomic, is_foreign;
  };

  static uint64_t interval() { return Block::running->barriers(); }

  template <class Visitor>
  void visit(const Access& access, Visitor visitor) {
    const uint64_t rank = thread_rank(), warp = rank / 32, lane = rank % 32,
                   exchanges = Block::running->exchanges(warp);
    const Turn turn{warp << 40 | exchanges << 5 | lane, (31 - warp) << 40 | exchanges << 5 | (31 - lane)};
    for (size_t at = 0; at < access.size; at += 4) {
      const bool has_room = access.is_shared || cells_.size() < kMaxCells;
      const auto cell = has_room ? cells_.try_emplace(access.address + at).first : cells_.find(access.address + at);
      if (cell == cells_.end()) continue;
      if constexpr (std::is_invocable_v<Visitor, Cell&, Turn>)
        visitor(cell->second, turn);
      else
        visitor(cell->second, turn, at, std::min<size_t>(4, access.size - at));
    }
  }

  void found(Order order, const Access& access) {
    races_.breaks[order] = true;
    races_.are_in_global_memory |= !access.is_shared;
  }

  Races& races_;
  std::unordered_map<char*, Cell> cells_;
};

}  // namespace devshim
