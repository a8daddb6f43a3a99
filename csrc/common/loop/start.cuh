// How a block gets to its first tile. Until that is requested the memory is idle, and a lone warp
// takes a microsecond for 500 instructions, so the commonest calls have short ways. They also use
// the time in which the kernel before is ending: what they read then is a guess, which is checked
// afterwards or serves only as a hint.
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
    const int request = count_lanes(lanes_where(exists && end <= position));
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

// There are then more blocks than SMs, and those that finish first get the odd requests.
template <class Source>
FMLA_DEVICE Share dealt_share(const LoopArguments<Source>& args, int part) {
  const auto cut = [&](int index) {
    return Cut{min(index * args.dealt, args.sharing.requests - args.sharing.parts + index), 0};
  };
  return {cut(part), cut(part + 1)};
}

template <class Source>
FMLA_DEVICE bool can_guess(const LoopArguments<Source>& args) {
  if constexpr (Source::kMayGuess) return args.source.can_guess() && !args.listing.pieces;
  return false;
}

// Whether the loader finds the share itself, from guessed lengths.
template <class Source>
FMLA_DEVICE bool is_share_guessed(const LoopArguments<Source>& args) {
  return can_guess(args) && args.sharing.requests <= kWarpSize;
}

// The unchecked length of the request with this lane's number, if the share is guessed. A kernel
// asks for it first of all, and does not wait for it before its first barrier.
template <class Source>
FMLA_DEVICE uint32_t guess_own_tokens(const LoopArguments<Source>& args) {
  if constexpr (Source::kMayGuess) {
    if (is_share_guessed(args) && lane_id() < args.sharing.requests) {
      return args.source.guess_tokens(lane_id());
    }
  }
  return 0;
}

struct Guess {
  Share share;
  int first_length;  // of its first request
};

template <class Source>
FMLA_DEVICE Guess guess_share(const LoopArguments<Source>& args, int part, uint32_t own_tokens) {
  const int length = args.source.checked(own_tokens);
  const Share share = share_of_few(
      args.sharing, part, [&](int) { return args.sharing.request_cost + tiles_of(length); });
  return {share, from_lane(length, share.begin.request)};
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

struct Beginning {
  Cut cut, end;  // of the share
  int length;    // of its first request

  FMLA_DEVICE int tiles() const {
    return (end.request == cut.request ? end.tile : tiles_of(length)) - cut.tile;
  }
};

// Where the block probably begins. It may be anywhere, or nowhere.
template <class Loop, class Source>
FMLA_DEVICE Beginning likely_beginning(const LoopArguments<Source>& args, BlockMemory<Loop>& memory,
                                       uint32_t own_tokens) {
  if (!can_guess(args)) wait_for_previous_kernel();
  if (is_share_guessed(args)) {
    const auto [share, length] = guess_share(args, memory.place.part, own_tokens);
    return {share.begin, share.end, share.segments() ? length : 0};
  }
  Cut cut, end;
  if (args.sharing.plan && args.sharing.requests > kWarpSize) {
    const auto* const row =
        reinterpret_cast<const Cut*>(args.sharing.plan + memory.place.part * kPlanColumns);
    cut = load_early(row[0]), end = load_early(row[1]);
  } else {
    memory.wait_for_share();
    if (!memory.share.segments()) return {};
    cut = memory.share.begin, end = memory.share.end;
    if (args.listing.pieces) {
      const ListedPiece piece = args.listing.pieces[cut.request];
      cut = {piece.request, piece.first_tile}, end = {piece.request, piece.end_tile};
    }
  }
  if (cut.request < 0 || cut.request >= args.sharing.requests) return {};
  return {cut, end,
          can_guess(args) ? args.source.checked(args.source.guess_tokens(cut.request))
                          : args.source.length(cut.request)};
}

// A value warpgroup has nothing to do yet, and asks for some tokens before the loader can. That
// pays only with few rows in all, and where the copy engine is not needed for every token.
//
// L2 is hardly quicker than memory, which would stand idle while a whole tile came from L2. So the
// tokens are runs from several tiles, and come while the rest of those keep the memory busy.
template <class Loop, class Source>
FMLA_DEVICE void prefetch_first_tokens(const LoopArguments<Source>& args, BlockMemory<Loop>& memory,
                                       uint32_t own_tokens) {
  constexpr int kRun = 4, kTileRuns = kTileTokens / kRun, kSpread = 4;
  constexpr int kTiles = Loop::Storage::kEncoded ? 2 : 1;  // that the runs amount to
  if (args.results.q.queries * args.results.q.group > 64) return;
  const Beginning beginning = likely_beginning(args, memory, own_tokens);
  const int tiles = min(max(beginning.tiles(), kTiles), kSpread * kTiles);
  const uint32_t run = lane_id() / kRun * kGroupWarps + threadIdx.x / kWarpSize % kGroupWarps;
  const uint32_t offset = run * tiles / kTiles * kRun + lane_id() % kRun;
  const uint32_t index = static_cast<uint32_t>(beginning.cut.tile) * kTileTokens + offset;
  if (run >= min(kTiles, beginning.tiles()) * kTileRuns || index >= max(beginning.length, 0))
    return;
  const Segment segment = args.source.segment(beginning.cut.request, beginning.length);
  const int entry = load_early(*args.source.entry(segment, index));
  const Token token = args.source.locate(segment, index, entry, memory.place.cache_head);
  if (token.present) prefetch_bytes(token.address, Loop::Storage::kBytes, args.policy);
}

}  // namespace fmla
