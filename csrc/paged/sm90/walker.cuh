// One warp cuts its block's part into pieces, and posts them ahead of the other warps.
#pragma once

#include "paged/sm90/block.cuh"

namespace fmla::paged {

// The blocks of rows of a long prefill find each other's tokens in L2 only if they keep in step. So
// a part that begins within such an item takes that piece last. All the parts then begin their
// items together, and end them together.
FMLA_DEVICE bool is_long_tail(const Work& work, const Piece& piece) {
  return piece.slot == Partials::slot(blockIdx.x, false) && !work.results.cutting.most &&
         work.shares_tokens(piece.item) && piece.seen.end - piece.seen.begin >= Work::kLongTokens;
}

FMLA_DEVICE void walk(const Arguments& args, const Start& start, PieceQueue& queue) {
  PieceQueue::Cursor at;
  const auto post = [&](const Piece& piece) { queue.post(at, piece); };
  if (args.deal.pieces) {
    wait_for_previous_kernel();
    args.deal.walk(args.work, blockIdx.x, post);
    post({});
  } else {
    bool deferred = false;
    const PartStart& found = start.walk(args.work, [&](const Piece& piece) {
      if (!is_long_tail(args.work, piece)) return post(piece);
      if (lane_id() == 0) queue.deferred = piece;
      deferred = true;
    });
    sync_warp();
    if (deferred) post(queue.deferred);
    post({});
    if (lane_id() == 0) args.work.record_split(blockIdx.x, found);
  }
  if (lane_id() == 0) publish_to_next_kernel();
}

}  // namespace fmla::paged
