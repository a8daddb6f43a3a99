// One warp cuts its block's part into pieces, and posts them ahead of the other warps.
#pragma once

#include "paged/sm90/block.cuh"

namespace fmla::paged {

// The blocks of rows of a long prefill find each other's tokens in L2 only if they keep in step. So
// a part that begins within such an item takes that piece last. All the parts then begin their
// items together, and end them together.
FMLA_DEVICE bool is_long_tail(const Work& work, const Piece& piece) {
  constexpr int kLongTokens = 8192;
  return piece.slot == Partials::slot(blockIdx.x, false) && !work.results.cutting.most &&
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

template <bool kManyRows>
FMLA_DEVICE void walk(const Arguments& args, const Start& start, PieceQueue& queue) {
  PieceQueue::Cursor at;
  const auto post = [&](const Piece& piece) { queue.post(at, piece); };
  if (args.deal.pieces) {
    wait_for_previous_kernel();
    args.deal.walk(args.work, blockIdx.x, post);
    post({});
  } else {
    if (kManyRows && lane_id() == 0) queue.deferred.end_tile = 0;  // a flag would take a register
    const PartStart& found = start.walk(args.work, [&](const Piece& piece) {
      if (!kManyRows || !is_long_tail(args.work, piece)) return post(piece);
      if (lane_id() == 0) queue.deferred = piece;
    });
    sync_warp();
    if (kManyRows && any_lane(queue.deferred.end_tile > 0)) {
      Piece last = queue.deferred;
      last.rotation = rotation_of(args, last, found);
      post(last);
    }
    post({});
    if (lane_id() == 0) args.work.record_split(blockIdx.x, found);
  }
  if (lane_id() == 0) publish_to_next_kernel();
}

}  // namespace fmla::paged
