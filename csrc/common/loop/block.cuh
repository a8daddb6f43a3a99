// What the warpgroups of a block have in common: the kernel's arguments and its shared memory.
#pragma once

#include "common/loop/ring.cuh"
#include "common/loop/storage.cuh"
#include "common/share.cuh"
#include "common/sm90/copy.cuh"

namespace fmla {

// One loader, one scorer and the value warpgroups.
constexpr int kBlockWarps = 2 * kGroupWarps + kValueWarps;
constexpr int kBlockThreads = kBlockWarps * kWarpSize;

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

template <class Loop>
struct BlockMemory : Loop::Stages {
  typename Loop::Buffers buffers;
  RingState<Loop::kUpperStages, Loop::kRows> ring;
  ShareFinder<kGroupWarps> finder;
  typename Loop::Exchange exchange;
  Share share;
  Place place;
  Segment segments[kGroupWarps];  // the one that each loader warp is in

  FMLA_DEVICE auto& upper_queries(int stage, int buffer) {
    if constexpr (Loop::kQueriesInRing) {
      return this->upper[stage];
    } else {
      return buffers.upper_queries[buffer];
    }
  }
};

}  // namespace fmla
