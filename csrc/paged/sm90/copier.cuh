// A copier warp brings in every third tile of its block's part, and writes the tile's note. It
// looks up the pages of its next tile before it copies this one. No piece is posted until the
// kernel before has ended.
#pragma once

#include "paged/sm90/query_copies.cuh"
#include "paged/sm90/stream.cuh"

namespace fmla::paged {

template <class Shape>
class Copier {
 public:
  FMLA_DEVICE Copier(const Arguments& arguments, Memory<Shape>& memory)
      : args_(arguments),
        batch_(arguments.work.batch),
        memory_(memory),
        filler_{arguments, memory} {}

  FMLA_DEVICE void run(int index) {
    if constexpr (kPrefetches) prefetch(index);
    filler_.stage.advance(index);
    int skipped = index;  // tiles of the next piece that come before this warp's first
    bool first = true;
    for (PieceQueue::Cursor at; memory_.queue.wait_for_piece(at); memory_.queue.release(at)) {
      const Piece& piece = memory_.queue.pieces[at.entry()];
      const int end = uniform(piece.end_tile);
      int tile = uniform(piece.begin_tile) + skipped;
      if (has_staged_queries<Shape>(piece) && --tile < uniform(piece.begin_tile)) {
        copy_queries(filler_, piece.item);
        if (first) memory_.begun[0].arrive_if(lane_id() == 0);  // as `wants_order` has it
        tile += kCopiers, filler_.stage.advance(kCopiers), first = false;
      }
      Ids next = look_up(piece, tile);
      // After the block's first tile, `stream` may take a piece from its beginning.
      for (bool streams_first = kStreamsAtOnce && !first; tile < end; streams_first = false) {
        if (!streams_first) [[likely]] {
          const Ids ids = next;
          next = look_up(piece, tile + kCopiers);
          if (ids.boxed) filler_.pace();
          copy(piece, filler_.rotated(piece, tile), ids, first && wants_order(piece));
          tile += kCopiers, filler_.stage.advance(kCopiers), first = false;
        } else if (Shape::kWidens) {
          prefetch_queries<Shape>(args_.work.results, piece.item, index);
        }
        if constexpr (Shape::kGroupProducts) stream(filler_, piece, tile, next);
      }
      skipped = tile - end, first = false;
    }
  }

 private:
  using Ids = typename Filler<Shape>::Ids;
  static constexpr int kLaneRows = Filler<Shape>::kLaneRows, kLooks = 8;
  static constexpr bool kStreamsAtOnce = Shape::kGroupProducts && Shape::kHoldsTwoSteps;
  // Where tiles are widened, that is the bound, and a prefetch only delays a short call.
  static constexpr bool kPrefetches = !Shape::Values::kAlongTokens && !Shape::kWidens;

  // While the kernel before is ending, a decode asks for tiles that it will probably want. They are
  // every other one, so that those between keep the memory busy while one comes from L2.
  FMLA_DEVICE void prefetch(int index) const {
    if (!args_.prefetches) return;
    Piece piece;
    if (args_.memo.filled) {
      piece = memory_.start.recalled_piece();
    } else {
      const PartStart& start = memory_.start.guess();
      if (any_lane(!args_.follows_line() || start.request >= batch_.requests)) return;
      piece = args_.work.likely_first_piece(args_.order.own_part(), start);
    }
    const int tile = piece.begin_tile + 2 * index;
    if (any_lane(tile >= piece.end_tile || piece.item.rows > kGroupRows)) return;
    // In a block that began late the walker posts at once, and a prefetch would delay the copies.
#pragma unroll 1
    for (int look = 0; look < kLooks; ++look) {
      if (any_lane(memory_.queue.has_contents(PieceQueue::Cursor()))) return;
    }
    const Ids ids = look_up_rows<true>(piece, tile);
#pragma unroll
    for (int pass = 0; pass < kLaneRows; ++pass) {
      if (!filler_.exists(ids.pages[pass])) continue;
      const Slot slot = slot_of(piece, tile, pass * kWarpSize + fresh_lane_id(), ids.pages[pass]);
      prefetch_row<typename Shape::Keys>(slot.in(args_.keys.pages));
      prefetch_row<typename Shape::Values>(slot.in(args_.values.pages));
    }
    sync_warp();
  }

  FMLA_DEVICE Ids look_up(const Piece& piece, int tile) const {
    Ids ids{};
    if (any_lane(tile >= piece.end_tile)) return ids;
    tile = filler_.rotated(piece, tile);
    const Span seen = piece.seen;
    if (!any_lane(args_.boxes & (may_trim() | lies_in(seen, piece, tile)))) {
      return look_up_rows(piece, tile);
    }
    const int token = token_at(piece, tile, fresh_lane_id() * kLaneRows);
    ids.boxed = true;
    ids.pages[0] = is_box_seen(seen, token) ? batch_.page_of(piece.sequence, token) : -1;
    return ids;
  }

  // Whether a tile that is seen only in part can come in boxes too. A lone warp takes two
  // microseconds to copy one in runs.
  FMLA_DEVICE bool may_trim() const {
    return !Shape::Values::kAlongTokens && !(Shape::kTokenScales && args_.scoring.token_scales);
  }

  FMLA_DEVICE bool is_box_seen(Span seen, int token) const {
    return ((token | (filler_.box_rows() - 1)) >= seen.begin) &
           ((token & -filler_.box_rows()) < seen.end);
  }

  template <bool kGuess = false>
  FMLA_DEVICE Ids look_up_rows(const Piece& piece, int tile) const {
    const Span seen = piece.seen;
    Ids ids{};
#pragma unroll
    for (int pass = 0; pass < kLaneRows; ++pass) {
      const int token = token_at(piece, tile, pass * kWarpSize + fresh_lane_id());
      const bool wanted = (token >= seen.begin) & (token < seen.end);
      ids.pages[pass] = wanted ? batch_.page_of<kGuess>(piece.sequence, token) : -1;
    }
    return ids;
  }

  FMLA_DEVICE Slot slot_of(const Piece& piece, int tile, uint32_t row, int page) const {
    return {page, batch_.place_of(token_at(piece, tile, row)), head_of(piece.item, row)};
  }

  static FMLA_DEVICE int head_of(const Item& item, uint32_t row) {
    return item.first_head + (row << item.head_bits) / Shape::kRows;
  }

  // Tiles that are asked for together all come when the last does. So a block asks for its first
  // three in order, unless they are all it has and are quickly multiplied.
  static FMLA_DEVICE bool wants_order(const Piece& piece) {
    return any_lane(piece.item.rows > kFewRows || piece.end_tile - piece.begin_tile > kCopiers);
  }

  FMLA_DEVICE void copy(const Piece& piece, int tile, Ids ids, bool in_order) {
    const int own_token = token_at(piece, tile, fresh_lane_id() * kLaneRows);
    if (ids.boxed && any_lane(!filler_.exists(ids.pages[0]) & is_box_seen(piece.seen, own_token))) {
      ids = look_up_rows(piece, tile);
    }
    const bool whole = Shape::Values::kAlongTokens || any_lane(lies_in(piece.seen, piece, tile));
    TileNote note{.plain = lies_in(piece.seen_by_all, piece, tile) &&
                           (!Shape::kOptions || args_.scoring.plain()),
                  .impossible = piece.sequence.keys < 0};
    const bool boxed = any_lane(ids.boxed);
    if (in_order && filler_.stage.entry() > 0) memory_.begun[filler_.stage.entry() - 1].wait(0);
    if (boxed) {
      copy_boxes(piece, slot_of(piece, tile, fresh_lane_id() * kLaneRows, ids.pages[0]),
                 whole ? filler_.filled() : landed());
    } else if (!Shape::Values::kAlongTokens && args_.gathers) {
      gather(piece.item, ids, note);
    } else {
      copy_runs(piece, tile, ids, note);
    }
    if (in_order) memory_.begun[filler_.stage.entry()].arrive_if(lane_id() == 0);
    if (boxed && !whole) trim(piece, tile);
    if (!boxed && Shape::kGroupProducts && !any_lane(args_.work.has_few_rows(piece.item.request))) {
      filler_.show_to_products();
    }
    filler_.hand_over(note, boxed && whole);
  }

  FMLA_DEVICE void copy_boxes(const Piece& piece, Slot own, const Barrier& barrier) {
    const L2Policy policy =
        filler_.shares_tokens(piece.item) ? L2Policy::kNormal : L2Policy::kEvictFirst;
    filler_.ask_for_boxes(own, barrier, policy, args_.paces && !any_lane(is_shared(piece)));
    copy_scales<kLaneRows>(fresh_lane_id() * kLaneRows, own, true);
    filler_.mark_all_present();
  }

  FMLA_DEVICE Barrier& landed() const { return memory_.landed[filler_.stage.entry()]; }

  // Waits for the boxes, and clears the values that no row sees, which may be NaN.
  FMLA_DEVICE void trim(const Piece& piece, int tile) {
    if constexpr (!Shape::Values::kAlongTokens) {
      using Values = typename Shape::Values;
      sync_warp();
      if (elect_lane()) landed().arrive_expecting(sizeof(memory_.tiles[0]));
      const uint32_t values = shared_address(memory_.tiles[filler_.stage.entry()].values);
#pragma unroll 1
      for (int first = 0; first < Shape::kRows; first += kWarpSize) {
        const int row = first + fresh_lane_id(), token = token_at(piece, tile, row);
        const bool seen = (token >= piece.seen.begin) & (token < piece.seen.end);
        const uint32_t present = lanes_where(seen);
        if (lane_id() == 0) memory_.present[filler_.stage.entry()][first / kWarpSize] = present;
        landed().wait(0);
        if (seen) continue;
#pragma unroll 1
        for (uint32_t line = 0; line < Shape::kValueBytes; line += Values::kChunkBytes) {
#pragma unroll
          for (int run = 0; run < Values::kPitch / kRunBytes; ++run) {
            store_shared(values + line + Values::offset(row, run), uint4{});
          }
        }
      }
      fence_for_async_units();
      sync_warp();
      landed().arrive_if(lane_id() == 0);  // an empty phase, so that the next is even too
    }
  }

  // Calls copy(first row, own page, lanes whose page exists) for every 32 rows.
  template <class Copy>
  FMLA_DEVICE void for_each_pass(Ids ids, TileNote& note, Copy copy) {
    memory_.stages.wait_for_room(filler_.stage);
#pragma unroll 1
    for (int first = 0; first < Shape::kRows; first += kWarpSize) {
      const int page = ids.take();
      const uint32_t present = lanes_where(filler_.exists(page));
      note.plain &= present == ~0u;
      note.impossible |= any_lane(page >= batch_.table.pages);
      copy(first, page, present);
      if (lane_id() == 0) memory_.present[filler_.stage.entry()][first / kWarpSize] = present;
    }
  }

  FMLA_DEVICE void copy_runs(const Piece& piece, int tile, Ids ids, TileNote& note) {
    const uint32_t keys = memory_.keys(filler_.stage);
    for_each_pass(ids, note, [&](int first, int page, uint32_t present) {
      const int row = first + lane_id();
      const Slot slot = slot_of(piece, tile, row, filler_.exists(page) ? page : 0);
      Shape::Keys::copy_runs(args_.keys, keys, first, slot, present);
      Shape::Values::copy_runs(args_.values, keys + Shape::kKeyBytes, first, slot, present);
      copy_scales<1>(row, slot, filler_.exists(page));
    });
  }

  FMLA_DEVICE void gather(const Item item, Ids ids, TileNote& note) {
    if constexpr (!Shape::Values::kAlongTokens) {
      const uint32_t keys = memory_.keys(filler_.stage);
      for_each_pass(ids, note, [&](int first, int page, uint32_t) {
        const int row = first + fresh_lane_id() % kWarpSize, head = head_of(item, row);
        const Gather<typename Shape::Keys> of_keys(args_.keys.pages, row, head, keys);
        const Gather<typename Shape::Values> of_values(args_.values.pages, row, head,
                                                       keys + Shape::kKeyBytes);
        gather_rows<kLineRuns>(filler_.exists(page) ? page : -1, of_keys, of_values);
        copy_scales<1>(row, {filler_.exists(page) ? page : 0, 0, head}, filler_.exists(page));
      });
    }
  }

  // Those of so many rows of one page.
  template <int kRows>
  FMLA_DEVICE void copy_scales(int row, Slot slot, bool live) {
    if (!Shape::kTokenScales || !args_.scoring.token_scales) return;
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
    auto& scales = memory_.scales[filler_.stage.entry()];
    copy_all(scales.keys + row, args_.scoring.keys);
    copy_all(scales.values + row, args_.scoring.values);
  }

  const Arguments& args_;
  const Batch& batch_;
  Memory<Shape>& memory_;
  Filler<Shape> filler_;
};

}  // namespace fmla::paged
