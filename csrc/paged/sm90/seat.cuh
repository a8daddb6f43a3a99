// How the eight attenders share a piece.
#pragma once

#include "paged/sm90/block.cuh"

namespace fmla::paged {

// With few query rows, each warp of a warpgroup takes one unit of a tile: another head, or other
// tokens. With many, each takes 16 rows and the whole tile. The second warpgroup takes further
// rows if there are any, or the second head of a pair, or else half of each tile.
// With few rows it takes every other tile instead.
struct Seat {
  bool few, alternates;
  int head, first_row;  // within the item

  FMLA_DEVICE Seat(const Work& work, const Item& item, int warp)
      : few(work.has_few_rows(item.request)),
        alternates(item.rows <= group_rows() && (few || !item.head_bits)),
        head((few ? warp : warp / kGroupWarps) & ((1 << item.head_bits) - 1)),
        first_row((few ? 0 : warp % kGroupWarps * kWarpRows) +
                  (item.rows <= group_rows() ? 0 : warp / kGroupWarps * group_rows())) {}

  FMLA_DEVICE int group_rows() const { return few ? kWarpRows : kGroupRows; }

  // Row h of the two that a lane has a share of.
  FMLA_DEVICE int row(int h) const { return first_row + 8 * h + lane_id() / 4; }
};

// Over the four lanes that share a row.
FMLA_DEVICE float max_over_row(float x) {
  x = fmaxf(x, from_lane_xor(x, 1));
  return fmaxf(x, from_lane_xor(x, 2));
}

FMLA_DEVICE float sum_over_row(float x) {
  x += from_lane_xor(x, 1);
  return x + from_lane_xor(x, 2);
}

FMLA_DEVICE void sync_attenders() { sync_threads<1, kAttenders * kWarpSize>(); }

}  // namespace fmla::paged
