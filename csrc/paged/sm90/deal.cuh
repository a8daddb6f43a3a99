// Shares out a batch-invariant call that has only decodes, as a Listing does for latent attention.
// On the line, a part could get a whole piece too many, and a short call has few to a part.
#pragma once

#include "paged/work.cuh"

namespace fmla::paged {

// The cache heads of a piece take consecutive numbers in the deal.
struct Deal {
  ListedPiece* pieces = nullptr;  // of cache head 0, from the longest; null if the line is followed
  int* count = nullptr;
  Divisor heads;

  Deal(const PagedAttentionParams& p, const Work& work) : heads(p.q.cache_heads) {
    if (!p.scratch || !bytes(p)) return;
    const size_t offset = (work.results.scratch_bytes() + 15) / 16 * 16;
    pieces = reinterpret_cast<ListedPiece*>(p.scratch + offset);
    count = reinterpret_cast<int*>(pieces + p.requests * p.cutting.most);
  }

  // Of scratch, behind the results'. One more entry has room for the count and the alignment.
  static size_t bytes(const PagedAttentionParams& p) {
    if (!p.cutting.most || p.q.queries * p.q.group > ItemResults::kMostCutRows) return 0;
    return (size_t{1} * p.requests * p.cutting.most + 1) * sizeof(ListedPiece);
  }

  // A whole warp calls it.
  FMLA_DEVICE void list(const Work& work, int request) const {
    const auto cut = [&](int index) {
      const Sequence s = work.batch.sequence(index);
      const Piece whole = work.whole_item(s, 0, 0);
      return CutRequest{whole.end_tile - whole.begin_tile,
                        work.rows_of(s) ? work.cut_count(whole) : 0};
    };
    const CutRequest own = cut(request);
    const Ranking ranking = rank_pieces(request, own, work.batch.requests, cut);
    const int first_slot = request * heads.value * work.results.cutting.most;
    for (int rank = lane_id(); rank < own.pieces; rank += kWarpSize) {
      pieces[ranking.first + rank] = {request, first_tile_of(rank, own.pieces, own.tiles),
                                      first_tile_of(rank + 1, own.pieces, own.tiles),
                                      own.pieces > 1 ? first_slot + rank : Partials::kWhole};
    }
    if (lane_id() > 0) return;
    if (request == 0) *count = ranking.count;
    work.record_cuts(request);
  }

  // Calls visit(piece) for each piece of a part in turn.
  template <class Visit>
  FMLA_DEVICE void walk(const Work& work, int part, Visit visit) const {
    const int parts = work.results.parts, numbers = *count * heads.value;
    for (int turn = 0;; ++turn) {
      const int number = Listing::number_of(part, turn, parts);
      if (number >= numbers) return;
      const int index = heads.quotient(number), head = number - index * heads.value;
      const ListedPiece listed = pieces[index];
      Piece piece = work.whole_item(work.batch.sequence(listed.request), head, 0);
      piece.end_tile = piece.begin_tile + listed.end_tile, piece.begin_tile += listed.first_tile;
      if (listed.slot != Partials::kWhole) {
        piece.slot = listed.slot + head * work.results.cutting.most;
      }
      visit(piece);
    }
  }
};

void launch_listing(const Work& work, const Deal& deal, Stream stream);

}  // namespace fmla::paged
