// What a main loop learns from a Source of tokens, and the arguments of its kernel.
#pragma once

#include "common/rows.cuh"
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

  // `queries` is how many of them one request has.
  template <class Params>
  LoopArguments(const Params& p, int queries)
      : source(p),
        results{p.q, p.options, RowGrid(queries * p.q.group, p.q.group, p.q.cache_heads)},
        sharing{p.sharing, Divisor(p.sharing.parts)},
        format(p.format) {
    results.partials = Partials::within(p.scratch, blocks(), results.grid.rows_per_block);
  }

  int blocks() const { return sharing.parts * results.grid.blocks_per_part.value; }
};

}  // namespace fmla
