// How a block gets to its first tile. Until that is requested the memory is idle, and a lone warp
// takes a microsecond for 500 instructions, so the commonest calls have short ways.
#pragma once

#include "common/loop/block.cuh"

namespace fmla {

// A lane measures each request.
template <class Cost>
FMLA_DEVICE Share share_of_few(const DividedSharing& sharing, int part, Cost cost) {
  const bool exists = lane_id() < sharing.requests;
  const int units = exists ? cost(lane_id()) : 0;
  int end = units;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int below = from_lane_below(end, distance);
    if (lane_id() >= distance) end += below;
  }
  const int total = from_lane(end, kWarpSize - 1), share = share_of(total, sharing.by_parts);
  const auto place = [&](int index) {
    const int position = min(index * share, total);
    const int request = __popc(lanes_where(exists && end <= position));
    const int start = max_over_warp(end <= position ? end : 0);
    return PlacedCut{cut_at(request, position - start, sharing.request_cost), start};
  };
  return share_between(sharing, place(part), place(part + 1), share);
}

// Whether the arguments alone settle the shares, which then need not wait for the kernel before.
template <class Source>
FMLA_DEVICE bool is_share_known(const LoopArguments<Source>& args) {
  return Source::kMayBeEven && args.common_cost.value > 1;
}

template <class Source>
FMLA_DEVICE Share known_share(const LoopArguments<Source>& args, int part) {
  const DividedSharing& sharing = args.sharing;
  const uint32_t units = args.common_cost.value;
  const int total = units * sharing.requests;
  const uint32_t share = share_of(total, sharing.by_parts);
  const auto place = [&](int index) {
    const uint32_t position = min(index * share, total),
                   request = args.common_cost.quotient(position);
    return PlacedCut{cut_at(request, position - request * units, sharing.request_cost),
                     request * units};
  };
  return share_between(sharing, place(part), place(part + 1), share);
}

// A whole warpgroup calls it.
template <class Loop, class Source>
FMLA_DEVICE Share find_share(const LoopArguments<Source>& args, BlockMemory<Loop>& memory) {
  const DividedSharing& sharing = args.sharing;
  const int part = memory.place.part;
  const auto tiles = [&](int request) { return tiles_of(args.source.length(request)); };
  const auto cost = [&](int request) { return sharing.request_cost + tiles(request); };
  if (args.listing.pieces) return args.listed_share(part);
  if (sharing.requests <= kWarpSize) return share_of_few(sharing, part, cost);
  return memory.finder.find(sharing, part, tiles);
}

// Where the block probably begins. It may be anywhere, or nowhere.
template <class Loop, class Source>
FMLA_DEVICE Cut likely_beginning(const LoopArguments<Source>& args, BlockMemory<Loop>& memory) {
  if (args.sharing.plan && args.sharing.requests > kWarpSize) {
    const int32_t* const row = args.sharing.plan + memory.place.part * kPlanColumns;
    return {row[0], row[1]};
  }
  memory.found.wait(0);
  if (!memory.share.segments()) return {-1, 0};
  if (!args.listing.pieces) return memory.share.begin;
  const ListedPiece piece = args.listing.pieces[memory.share.begin.request];
  return {piece.request, piece.first_tile};
}

// A value warpgroup has nothing to do yet, and asks for the first tokens before the loader can.
// That pays only in the narrow loop, and where the copy engine is not needed for every token.
template <class Loop, class Source>
FMLA_DEVICE void prefetch_first_tokens(const LoopArguments<Source>& args,
                                       BlockMemory<Loop>& memory) {
  constexpr int kEach = kTileTokens / kGroupWarps;
  wait_for_previous_kernel();
  const Cut cut = likely_beginning(args, memory);
  if (cut.request < 0 || cut.request >= args.sharing.requests || lane_id() >= kEach) return;
  const Segment segment = args.source.segment(cut.request);
  const uint32_t index = static_cast<uint32_t>(cut.tile) * kTileTokens +
                         threadIdx.x / kWarpSize % kGroupWarps * kEach + lane_id();
  if (index >= max(segment.length, 0)) return;
  const int entry = load_global(args.source.entry(segment, index));
  const Token token = args.source.locate(segment, index, entry, memory.place.cache_head);
  if (token.present) prefetch_bytes(token.address, Loop::Storage::kBytes, args.policy);
}

}  // namespace fmla
