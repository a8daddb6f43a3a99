// One warp finds the pieces of its block's part, and posts them ahead of the other warps.
#pragma once

#include "paged/sm90/block.cuh"

namespace fmla::paged {

// A part that begins within an item of a long prefill takes that piece last. All the parts then
// begin their items together, and end them together.
FMLA_DEVICE bool is_long_tail(const Work& work, int part, const Piece& piece) {
  return piece.slot == Partials::slot(part, false) && !work.results.cutting.most &&
         work.shares_tokens(piece.item) && piece.seen.end - piece.seen.begin >= kLongTokens;
}

// A part that lies wholly within such an item begins at a multiple of the share, and wraps round.
// Only the copiers know, so a token's position must not matter.
FMLA_DEVICE int rotation_of(const Arguments& args, const Piece& piece, const PartStart& start) {
  const uint32_t tiles = piece.end_tile - piece.begin_tile;
  const uint32_t period = args.work.tiling.many.tile.quotient(min(start.share, int64_t{INT32_MAX}));
  if (start.alone || tiles < period || !args.scoring.plain()) return 0;
  if (!lies_in(piece.seen_by_all, piece, piece.begin_tile) ||
      !lies_in(piece.seen_by_all, piece, piece.end_tile - 1)) {
    return 0;
  }
  return period - 1 - (piece.begin_tile + period - 1) % period;
}

template <bool kManyRows, class Post>
FMLA_DEVICE void walk_line(const Arguments& args, Start& start, Piece& deferred, Post post) {
  const int part = args.order.own_part();
  if (kManyRows && lane_id() == 0) deferred.end_tile = 0;  // a flag would take a register
  const PartStart& found = start.walk(args.work, part, [&](const Piece& piece) {
    if (!kManyRows || !is_long_tail(args.work, part, piece)) return post(piece);
    if (lane_id() == 0) deferred = piece;
  });
  sync_warp();
  if (kManyRows && any_lane(deferred.end_tile > 0)) {
    Piece last = deferred;
    last.rotation = rotation_of(args, last, found);
    post(last);
  }
  post({});
  if (args.memo.data && !args.memo.filled) copy_by_warp(found, args.opening().start);
  if (lane_id() == 0) args.work.record_split(part, found);
}

template <bool kManyRows>
FMLA_DEVICE void walk(const Arguments& args, Start& start, PieceQueue& queue) {
  const Memo& memo = args.memo;
  if (memo.filled) queue.post_first(start.recalled_piece());
  PieceQueue::Cursor at;
  const auto post = [&](const Piece& piece) {
    const bool noted = memo.data && at.is_first();
    if (noted && memo.filled) return at.advance();
    queue.post(at, piece);
    if (noted) copy_by_warp(queue.pieces[0], args.opening().first);
  };
  if (args.follows_line()) {
    walk_line<kManyRows>(args, start, queue.deferred, post);
  } else {
    wait_for_previous_kernel();
    const int part = args.order.own_part();
    if (args.deal.pieces) {
      args.deal.walk(args.work, part, post);
    } else {
      at.advance(memo.filled);
      MemoContents::of(memo).roster.walk(args.work, part, memo.filled, post);
    }
    post({});
  }
  if (lane_id() == 0) publish_to_next_kernel();
}

}  // namespace fmla::paged
