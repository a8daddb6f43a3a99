// A copier warp brings in every third tile of its block's part, and writes the tile's note. It
// looks up the pages of its next tile before it copies this one.
#pragma once

#include "paged/sm90/block.cuh"

namespace fmla::paged {

template <class Shape>
class Copier {
 public:
  static constexpr int kArrivals = kWarpSize + 1;

  FMLA_DEVICE Copier(const Arguments& arguments, Memory<Shape>& memory)
      : args_(arguments), batch_(arguments.work.batch), memory_(memory) {}

  FMLA_DEVICE void run(int index) {
    stage_.advance(index);
    int skipped = index;  // tiles of the next piece that come before this warp's first
    memory_.queue.for_each([&](const Piece& piece) {
      const int end = uniform(piece.end_tile);
      int tile = uniform(piece.begin_tile) + skipped;
      Ids next = look_up(piece, tile);
      for (; tile < end; tile += kCopiers, stage_.advance(kCopiers)) {
        const Ids ids = next;
        next = look_up(piece, tile + kCopiers);
        copy(piece, tile, ids);
      }
      skipped = tile - end;
    });
  }

 private:
  static constexpr int kPasses = Shape::kRows / kWarpSize;

  // Of this lane's rows; -1 for a token that no row of the item sees.
  struct Ids {
    int pages[kPasses];
  };

  FMLA_DEVICE Ids look_up(const Piece& piece, int tile) const {
    const Span seen = piece.seen;
    const int end = tile < piece.end_tile ? seen.end : 0;
    const Sequence sequence = piece.sequence;
    Ids ids;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = token_at<Shape>(piece, tile, pass * kWarpSize + lane_id());
      ids.pages[pass] =
          (token >= seen.begin) & (token < end) ? batch_.page_of(sequence, token) : -1;
    }
    return ids;
  }

  FMLA_DEVICE bool exists(uint32_t page) const { return page < batch_.table.pages; }

  FMLA_DEVICE void copy(const Piece& piece, int tile, Ids ids) {
    bool absent = false, impossible = piece.sequence.keys < 0;
#pragma unroll
    for (const int page : ids.pages)
      absent |= !exists(page), impossible |= page >= batch_.table.pages;
    absent = any_lane(absent), impossible = any_lane(impossible);
    const bool key_boxes = !absent && args_.keys.boxes, value_boxes = !absent && args_.values.boxes;
    // Other blocks of rows will want the same tokens.
    const bool shared =
        piece.item.rows < piece.item.request.queries * args_.work.results.group.value;
    const L2Policy policy = any_lane(shared) ? L2Policy::kNormal : L2Policy::kEvictFirst;

    memory_.stages.wait_for_room(stage_);
    Barrier& filled = memory_.stages.filled[stage_.entry()];
    TileNote& note = memory_.notes[stage_.entry()];
    const uint32_t keys = shared_address(&memory_.tiles[stage_.entry()]);
    const uint32_t values = keys + Shape::kKeyBytes;
#pragma unroll 1
    for (int first = 0; first < Shape::kRows; first += kWarpSize) {
      const int row = first + lane_id(), page = ids.pages[0];
#pragma unroll
      for (int pass = 1; pass < kPasses; ++pass) ids.pages[pass - 1] = ids.pages[pass];
      const uint32_t present = lanes_where(exists(page));
      const Slot slot{exists(page) ? page : 0, batch_.place_of(token_at<Shape>(piece, tile, row)),
                      piece.item.first_head + head_of_unit(piece.item, row / Shape::kUnitRows)};
      if (key_boxes) {
        Shape::Keys::copy_boxes(args_.keys, keys, row, slot, {args_.key_map, filled, policy});
      } else {
        Shape::Keys::copy_runs(args_.keys, keys, first, slot, present);
      }
      if (value_boxes) {
        Shape::Values::copy_boxes(args_.values, values, row, slot,
                                  {args_.value_map, filled, policy});
      } else {
        Shape::Values::copy_runs(args_.values, values, first, slot, present);
      }
      if (Shape::kEncoded && args_.scoring.token_scales) {
        auto& scales = memory_.scales[stage_.entry()];
        copy_scale(scales.keys[row], args_.scoring.keys, slot, exists(page));
        copy_scale(scales.values[row], args_.scoring.values, slot, exists(page));
      }
      if (lane_id() == 0) note.present[first / kWarpSize] = present;
    }

    if (lane_id() == 0) {
      note.plain = !absent && tile << piece.token_bits >= piece.seen_by_all.begin &&
                   (tile + 1) << piece.token_bits <= piece.seen_by_all.end &&
                   args_.scoring.cap == 0 && !args_.scoring.slopes.data;
      note.impossible = impossible;
    }
    filled.arrive_after_copies();
    sync_warp();
    if (elect_lane()) {
      filled.arrive_expecting(key_boxes * Shape::kKeyBytes + value_boxes * Shape::kValueBytes);
    }
  }

  static FMLA_DEVICE void copy_scale(float& target, const Scales& scales, Slot slot, bool live) {
    if (scales.data) {
      copy_async_4(shared_address(&target), slot.in(scales), live);
    } else {
      target = 1;
    }
  }

  const Arguments& args_;
  const Batch& batch_;
  Memory<Shape>& memory_;
  typename Memory<Shape>::Stages::Cursor stage_;
};

}  // namespace fmla::paged
