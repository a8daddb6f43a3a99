// What a memo holds. A block that had to wait for an SM would need three microseconds to find its
// first piece, and the whole call would wait for it.
#pragma once

#include "paged/work.cuh"

namespace fmla::paged {

// The items of a call that keeps them all whole, from the longest.
struct Roster {
  static constexpr int kMostItems = 4095, kMostSlots = 1024;

  struct alignas(8) Entry {
    uint16_t request, block;
    int head;
  };

  int count;
  Entry entries[kMostItems];

  // While it is made, each block of rows has a slot. This leaves a request enough, with no sum.
  static constexpr int64_t slots_before(int request, int64_t rows, int row_bits) {
    return request + (rows >> row_bits);
  }

  // Of a call, whichever requests a graph of it is given.
  static int64_t slots_of(const PagedAttentionParams& p, const Tiling& tiling) {
    return slots_before(p.requests, int64_t{p.ragged.total_queries} * p.q.group, tiling.row_bits);
  }

  static bool has_room(const PagedAttentionParams& p, const Tiling& tiling) {
    const int64_t slots = slots_of(p, tiling);
    return slots <= kMostSlots && slots * p.q.cache_heads <= kMostItems;
  }

  // Calls visit(piece) for each item that a part is dealt, from a turn on.
  template <class Visit>
  FMLA_DEVICE void walk(const Work& work, int part, int turn, Visit visit) const {
    for (const int parts = work.results.parts, items = count;; ++turn) {
      const int number = Listing::number_of(part, turn, parts);
      if (number >= items) return;
      const Entry entry = entries[number];
      const int first_row = entry.block << work.tiling.row_bits;
      visit(work.whole_item(work.batch.sequence(entry.request), entry.head, first_row));
    }
  }
};

// How a part begins.
struct Opening {
  PartStart start;  // on the line
  Piece first;      // with no tiles if the part is empty
};

struct MemoContents {
  static constexpr int kMostParts = 256;

  Roster roster;
  Opening openings[kMostParts];

  static FMLA_DEVICE MemoContents& of(const Memo& memo) {
    return *reinterpret_cast<MemoContents*>(memo.data);
  }
};
static_assert(sizeof(MemoContents) <= Memo::kBytes);

// A whole warp copies a struct. It may read global memory before the wait for the previous kernel.
template <class T>
FMLA_DEVICE void copy_by_warp(const T& source, T& target) {
  using Word = uint64_t;
  static_assert(alignof(T) == sizeof(Word) && sizeof(T) <= kWarpSize * sizeof(Word));
  const int lane = fresh_lane_id();
  sync_warp();
  if (lane < sizeof(T) / sizeof(Word)) {
    reinterpret_cast<Word*>(&target)[lane] = reinterpret_cast<const volatile Word*>(&source)[lane];
  }
  sync_warp();
}

void launch_roster(const PagedAttentionParams& p, const Work& work, Stream stream);

}  // namespace fmla::paged
