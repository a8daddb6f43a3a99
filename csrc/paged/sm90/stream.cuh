// A copier's short loops, for the tiles of a shared piece that every row sees whole. The attenders
// need the instructions that this spares, and a gather needs the time.
#pragma once

#include "paged/sm90/filler.cuh"
#include "paged/sm90/gather.cuh"

namespace fmla::paged {

// As Batch::page_of, or -1. The load comes last, since whatever else might set the result would
// wait for it.
FMLA_DEVICE int start_page_of(const Batch& batch, const Sequence& s, int token, bool wanted) {
  const uint32_t entry = batch.page_size.quotient(token);
  const auto& ids = batch.table.ids;
  return load_global_if(wanted & (ids.data != nullptr),
                        ids.data + (s.listed + entry * ids.column_stride),
                        wanted ? static_cast<int>(s.listed) + entry : -1);
}

// Calls copy(pages, this lane's token) for each tile before `stop`, until one lacks a page.
template <bool kBoxed, class Shape, class Copy>
FMLA_DEVICE void stream_tiles(Filler<Shape>& filler, const Piece& piece, int& tile, int stop,
                              typename Filler<Shape>::Ids& ids, Copy copy) {
  constexpr int kLaneRows = Filler<Shape>::kLaneRows, kPages = kBoxed ? 1 : kLaneRows;
  const Sequence sequence = piece.sequence;
  const int begin = uniform(piece.begin_tile), end = uniform(piece.end_tile);
  const int own_row = fresh_lane_id() * (kBoxed ? kLaneRows : 1);
  const int rows = kBoxed ? filler.box_rows() : 1;
  const int unseen = uniform((piece.seen.end + rows - 1) & -rows);  // the first box or token
  int copied = uniform(filler.rotated(piece, tile));
#pragma unroll 1
  do {
    const auto own = ids;
    bool missing = false;
#pragma unroll
    for (int i = 0; i < kPages; ++i) missing |= !filler.exists(own.pages[i]);
    if (any_lane(missing)) break;
    const int token = copied * Shape::kRows + own_row;
    copied += kCopiers, copied -= copied < end ? 0 : end - begin;
#pragma unroll
    for (int i = 0; i < kPages; ++i) {
      const int next = copied * Shape::kRows + i * kWarpSize + own_row;
      ids.pages[i] = start_page_of(filler.args.work.batch, sequence, next, next < unseen);
    }
    copy(own, token);
    if (Shape::kOptions) filler.mark_all_present();
    filler.hand_over({.plain = !Shape::kOptions || filler.args.scoring.plain()}, kBoxed);
    tile += kCopiers, filler.stage.advance(kCopiers);
  } while (tile < stop);
}

// Takes a copier's tiles from `tile` on for as long as it can, and keeps `ids` those of `tile`.
template <class Shape>
FMLA_DEVICE void stream(Filler<Shape>& filler, const Piece& piece, int& tile,
                        typename Filler<Shape>::Ids& ids) {
  const Arguments& args = filler.args;
  const Span seen = piece.seen_by_all;
  const int stop = uniform(min(piece.end_tile, seen.end >> piece.token_bits));
  if (any_lane(!args.streams | (tile >= stop) | (tile << piece.token_bits < seen.begin))) return;
  if (!any_lane(is_shared(piece))) return;
  // Tokens that no other item wants come from afar. The loop's boxes would let them stay in L2, and
  // the few stages of the widest 8-bit tiles leave no time for its short bursts.
  const bool needs_l2 = (Shape::kNarrow && args.boxes) || (Shape::kWidens && Shape::kCrowded);
  if (needs_l2 && !filler.shares_tokens(piece.item)) return;
  const int head = uniform(piece.item.first_head);  // a shared piece has only one
  if (Shape::kNarrow && args.boxes) {
    return stream_tiles<true>(filler, piece, tile, stop, ids, [&](auto own, int token) {
      filler.pace();
      filler.template ask_for_boxes<true>({own.pages[0], args.work.batch.place_of(token), head},
                                          filler.filled(), L2Policy::kNormal);
    });
  }
  const int lane = fresh_lane_id() % kWarpSize;
  const Gather<typename Shape::Keys> keys(args.keys.pages, lane, head);
  const Gather<typename Shape::Values> values(args.values.pages, lane, head, Shape::kKeyBytes);
  stream_tiles<false>(filler, piece, tile, stop, ids, [&](auto own, int) {
    const auto gather = [&](auto free, auto pages, const auto&... rows) {
      static_assert(Shape::Keys::kPitch == Shape::Values::kPitch);
      filler.memory.stages.wait_for_room(free);
#pragma unroll 1
      for (int first = 0; first < Shape::kRows; first += kWarpSize) {
        const uint32_t target = filler.memory.keys(filler.stage) + first * Shape::Keys::kPitch;
        gather_rows<Shape::kHoldsTwoSteps ? 2 : 4>(pages.take(), rows.moved(target)...);
      }
    };
    if constexpr (Shape::kHoldsTwoSteps) {
      gather(filler.stage, own, keys, values);
    } else {
      // The stage holds this warp's last tile, of the same piece. `attend_in_turns` releases the
      // tile before that only when it is done with these keys.
      static_assert(Shape::kStages == kCopiers && Shape::kStagesQueries);
      gather(filler.stage.previous(), own, keys), gather(filler.stage, own, values);
    }
    filler.show_to_products();
  });
}

}  // namespace fmla::paged
