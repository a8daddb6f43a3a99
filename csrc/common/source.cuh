// What a main loop learns from a Source of tokens, and the arguments of its kernel.
#pragma once

#include "common/pieces.cuh"
#include "common/share.cuh"

namespace fmla {

struct alignas(16) Destination {
  Request request;
  int slot;  // of the partial result, or Partials::kWhole
};

// A block's piece of one request. What its tiles have in common is worked out once and parked in
// shared memory, since the loaders have few registers.
struct alignas(16) Segment {
  Destination destination;
  int length;   // in tokens; -1 if the request's description is impossible
  int visible;  // how many of them the request's first query sees
  int end_tile;
  int first_list_length;
  const int32_t* lists[2];  // of the request's page ids or slots
};

// Where a Source found a token.
struct Token {
  bool present, impossible;
  const std::byte* address;
  int page, offset, page_size;
};

template <class Source>
struct LoopArguments {
  Source source;
  Results results;
  DividedSharing sharing;
  L2Policy policy = L2Policy::kNormal;  // of the cache
  Format format;
#ifndef __HIP__
  Timeline timeline;
#endif
  Listing listing;
  Divisor common_cost{1};  // of a request on the line; 1 unless the arguments settle every share
  int dealt = 0;           // as in SparseParams

  template <class Params>
  LoopArguments(const Params& p, const RowGrid& grid)
      : source(p),
        results{p.q, p.options, grid},
        sharing{p.sharing, Divisor(p.sharing.parts)},
        format(p.format) {
#ifndef __HIP__
    timeline = p.timeline;
#endif
    if (p.scratch && sharing.cutting.most) {
      listing = Listing::within(p.scratch, sharing, results);
    } else {
      results.partials = Partials::within(p.scratch, blocks(), results.grid.rows_per_block);
      if constexpr (Source::kMayBeEven) note_common_length(source.common_length());
    }
  }

  explicit LoopArguments(const MlaDecodeParams& p)
      : LoopArguments(p,
                      RowGrid(p.q.queries * p.q.group, p.q.group, p.q.cache_heads, p.block_rows)) {}

  explicit LoopArguments(const SparseParams& p)
      : LoopArguments(p, RowGrid(p.q.group, p.q.group, 1, p.block_rows)) {
    dealt = p.dealt;
  }

  int blocks() const { return sharing.parts * results.grid.blocks_per_part.value; }

  // Under a listing, the requests that a Share counts are entries of the list.
  FMLA_DEVICE Share listed_share(int part) const {
    const int first = part * listing.turns;
    return {{first, 0}, {first + listing.pieces_in(part, sharing.by_parts), 0}};
  }

  FMLA_DEVICE int request_at(int index) const {
    return listing.pieces ? listing.pieces[index].request : index;
  }

  FMLA_DEVICE ListedPiece piece_at(int index, const Place& place) const {
    ListedPiece piece = listing.pieces[index];
    const int in_part = blockIdx.x - place.part * results.grid.blocks_per_part.value;
    if (piece.slot != Partials::kWhole) piece.slot += in_part;
    return piece;
  }

 private:
  void note_common_length(int64_t length) {
    if (length < 0 || length > INT32_MAX) return;
    const int64_t cost = sharing.request_cost + tiles_of(length);
    if (cost * sharing.requests < INT32_MAX) common_cost = Divisor(cost);
  }
};

}  // namespace fmla
