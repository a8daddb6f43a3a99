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
    for (PieceQueue::Cursor at; memory_.queue.wait_for_piece(at); memory_.queue.release(at)) {
      const Piece& piece = memory_.queue.pieces[at.entry()];
      const int end = uniform(piece.end_tile);
      int tile = uniform(piece.begin_tile) + skipped;
      Ids next = look_up(piece, tile);
      for (; tile < end; tile += kCopiers, stage_.advance(kCopiers)) {
        const Ids ids = next;
        next = look_up(piece, tile + kCopiers);
        copy(piece, tile, ids);
      }
      skipped = tile - end;
    }
  }

 private:
  static constexpr int kLaneRows = Shape::kRows / kWarpSize;

  // Pages, or -1 for a token that no row of the item sees. For a tile in boxes a lane has just one,
  // for kLaneRows consecutive rows. Otherwise it has one for every 32nd row.
  struct Ids {
    bool boxed;
    int pages[kLaneRows];
  };

  static FMLA_DEVICE bool lies_in(Span span, const Piece& piece, int tile) {
    return (tile << piece.token_bits >= span.begin) & ((tile + 1) << piece.token_bits <= span.end);
  }

  FMLA_DEVICE Ids look_up(const Piece& piece, int tile) const {
    Ids ids{};
    if (any_lane(tile >= piece.end_tile)) return ids;
    if (!any_lane(args_.boxes & lies_in(piece.seen, piece, tile))) return look_up_rows(piece, tile);
    ids.boxed = true;
    ids.pages[0] =
        batch_.page_of(piece.sequence, token_at<Shape>(piece, tile, lane_id() * kLaneRows));
    return ids;
  }

  FMLA_DEVICE Ids look_up_rows(const Piece& piece, int tile) const {
    const Span seen = piece.seen;
    Ids ids{};
#pragma unroll
    for (int pass = 0; pass < kLaneRows; ++pass) {
      const int token = token_at<Shape>(piece, tile, pass * kWarpSize + fresh_lane_id());
      const bool wanted = (token >= seen.begin) & (token < seen.end);
      ids.pages[pass] = wanted ? batch_.page_of(piece.sequence, token) : -1;
    }
    return ids;
  }

  FMLA_DEVICE bool exists(uint32_t page) const { return page < batch_.table.pages; }

  FMLA_DEVICE Slot slot_of(const Piece& piece, int tile, uint32_t row, int page) const {
    return {page, batch_.place_of(token_at<Shape>(piece, tile, row)),
            piece.item.first_head + head_of_unit(piece.item, row / Shape::kUnitRows)};
  }

  FMLA_DEVICE void copy(const Piece& piece, int tile, Ids ids) {
    if (ids.boxed && any_lane(!exists(ids.pages[0]))) ids = look_up_rows(piece, tile);
    TileNote note{.plain = lies_in(piece.seen_by_all, piece, tile) && args_.scoring.plain(),
                  .impossible = piece.sequence.keys < 0,
                  .boxed = any_lane(ids.boxed)};
    if (note.boxed) {
      copy_boxes(piece, slot_of(piece, tile, lane_id() * kLaneRows, ids.pages[0]));
    } else {
      copy_runs(piece, tile, ids, note);
    }
    Barrier& filled = memory_.stages.filled[stage_.entry()];
    if (lane_id() == 0) memory_.notes[stage_.entry()] = note;
    filled.arrive_after_copies();
    sync_warp();
    if (elect_lane()) filled.arrive_expecting(note.boxed ? sizeof(memory_.tiles[0]) : 0);
  }

  FMLA_DEVICE void copy_boxes(const Piece& piece, Slot own) {
    // Other blocks of rows will want the same tokens.
    const bool shared =
        piece.item.rows < piece.item.request.queries * args_.work.results.group.value;
    const L2Policy policy = any_lane(shared) ? L2Policy::kNormal : L2Policy::kEvictFirst;
    const Barrier& filled = memory_.stages.filled[stage_.entry()];
    const uint32_t keys = shared_address(&memory_.tiles[stage_.entry()]);
    Slot slots[Shape::kRows / kStepTokens];
#pragma unroll
    for (int row = 0; row < Shape::kRows; row += kStepTokens) {
      const int lane = row / kLaneRows;
      slots[row / kStepTokens] = {from_lane(own.page, lane), from_lane(own.place, lane),
                                  from_lane(own.head, lane)};
    }
    memory_.stages.wait_for_room(stage_);
    if (elect_lane()) {
#pragma unroll
      for (int row = 0; row < Shape::kRows; row += kStepTokens) {
        Shape::Keys::copy_boxes(args_.keys, keys, row, slots[row / kStepTokens],
                                {args_.key_map, filled, policy});
      }
#pragma unroll
      for (int row = 0; row < Shape::kRows; row += kStepTokens) {
        Shape::Values::copy_boxes(args_.values, keys + Shape::kKeyBytes, row,
                                  slots[row / kStepTokens], {args_.value_map, filled, policy});
      }
    }
    copy_scales<kLaneRows>(lane_id() * kLaneRows, own, true);
    if (lane_id() < kLaneRows) memory_.present[stage_.entry()][lane_id()] = ~0u;
  }

  FMLA_DEVICE void copy_runs(const Piece& piece, int tile, Ids ids, TileNote& note) {
    const uint32_t keys = shared_address(&memory_.tiles[stage_.entry()]);
    memory_.stages.wait_for_room(stage_);
#pragma unroll 1
    for (int first = 0; first < Shape::kRows; first += kWarpSize) {
      const int row = first + lane_id(), page = ids.pages[0];
#pragma unroll
      for (int pass = 1; pass < kLaneRows; ++pass) ids.pages[pass - 1] = ids.pages[pass];
      const uint32_t present = lanes_where(exists(page));
      const Slot slot = slot_of(piece, tile, row, exists(page) ? page : 0);
      Shape::Keys::copy_runs(args_.keys, keys, first, slot, present);
      Shape::Values::copy_runs(args_.values, keys + Shape::kKeyBytes, first, slot, present);
      copy_scales<1>(row, slot, exists(page));
      if (lane_id() == 0) memory_.present[stage_.entry()][first / kWarpSize] = present;
      note.plain &= present == ~0u;
      note.impossible |= any_lane(page >= batch_.table.pages);
    }
  }

  // Those of so many rows of one page.
  template <int kRows>
  FMLA_DEVICE void copy_scales(int row, Slot slot, bool live) {
    if (!Shape::kEncoded || !args_.scoring.token_scales) return;
    const auto copy_all = [&](float* target, const Scales& scales) {
      const float* const source = slot.in(scales);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (scales.data) {
          copy_async_4(shared_address(target + i), source + i * scales.token_stride, live);
        } else {
          target[i] = 1;
        }
      }
    };
    auto& scales = memory_.scales[stage_.entry()];
    copy_all(scales.keys + row, args_.scoring.keys);
    copy_all(scales.values + row, args_.scoring.values);
  }

  const Arguments& args_;
  const Batch& batch_;
  Memory<Shape>& memory_;
  typename Memory<Shape>::Stages::Cursor stage_;
};

}  // namespace fmla::paged
