// What a main loop leaves for the combine besides its pieces.
#pragma once

#include "common/source.cuh"

namespace fmla {

// Tells the combine which parts hold the request that this one begins with.
template <class Source, class Tiles>
FMLA_DEVICE void record_split(const LoopArguments<Source>& args, const Share& share, Tiles tiles) {
  SplitRecord record{.splits = 1};
  if (share.begin.tile > 0 || (share.begin.request == share.end.request && share.end.tile > 0)) {
    const int64_t first_tile = share.begin_start + args.sharing.request_cost;
    const int64_t last_tile = first_tile + tiles(share.begin.request) - 1;
    const int first_part = first_tile / share.length, last_part = last_tile / share.length;
    record = {args.source.request(share.begin.request), first_part, last_part - first_part + 1,
              first_part * share.length < share.begin_start};
  }
  args.results.partials.records[blockIdx.x] = record;
}

template <class Source>
FMLA_DEVICE void record_split(const LoopArguments<Source>& args, const Share& share) {
  record_split(args, share, [&](int request) { return tiles_of(args.source.length(request)); });
}

}  // namespace fmla
