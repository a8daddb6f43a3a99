// What the warps of the lockstep kernel have in common.
#pragma once

#include "common/loop/start.cuh"
#include "common/sm90/mma.cuh"
#include "sparse/selected_tokens.cuh"

namespace fmla::lockstep {

using Arguments = LoopArguments<SelectedTokens>;

constexpr int kTeamWarps = kValueChunks, kTeamThreads = kTeamWarps * kWarpSize;
constexpr int kThreads = kTeamThreads + 2 * kGroupThreads;  // with the feeder and the weigher
constexpr int kStages = 4;
constexpr int kQuarters = 4;  // of the channels, over each of which two warps sum Q K^T
// Float16 weights reach 2^8, so that they still fit when they are multiplied by a value's factor.
constexpr int kHeadroom = 8;

template <class Storage_, class Element_, int kRows_>
struct Shape {
  using Storage = Storage_;
  using Element = Element_;  // of the queries and results
  static constexpr int kRows = kRows_, kRowBlocks = kRows / 8;
  static constexpr bool kBfloat16 = std::is_same_v<Element, Bfloat16>;
  static constexpr bool kRopeIsValue = Storage::kCodeChunks < kValueChunks;
};

// What passes from the team to the weigher, and back. Rows are 16 bytes longer than a tile needs,
// so that eight of them fall in different banks.
template <class Shape>
struct Handed {
  float4 scores[kQuarters][Shape::kRows][kTileTokens / 4 + 1];
  // As float16; and for bfloat16 values, as the sum of two bfloat16 numbers.
  uint2 weights[Shape::kRopeIsValue ? 3 : 1][Shape::kRows][kTileTokens / 4 + 2];
  float decay[Shape::kRows];
};

template <class Shape>
struct Memory {
  StagedTile tiles[kStages];
  Handed<Shape> handed[2];  // by tile
  float normaliser[Shape::kRows];
  // A bit for each token; absent ones are zeros. These outlive their stage.
  uint16_t present[2 * kStages][kGroupWarps];
  Barrier filled[kStages], drained[kStages];
  Recorder<0> recorder;
};

FMLA_DEVICE void sync_team() { sync_threads<1, kTeamThreads>(); }

// Signals between the team and the weigher. The first two go by the tile.
enum Signal { kScored = 3, kWeighed = 5, kNormalised = 7 };
FMLA_DEVICE void await(Signal signal, uint32_t tile = 0) {
  sync_threads_at<kTeamThreads + kGroupThreads>(signal + tile % 2);
}
FMLA_DEVICE void give(Signal signal, uint32_t tile = 0) {
  arrive_at<kTeamThreads + kGroupThreads>(signal + tile % 2);
}

// The team's first warp prepares the barriers while the feeder looks for its first tokens.
FMLA_DEVICE void announce_barriers() { arrive_at<kGroupThreads + kWarpSize>(2); }
FMLA_DEVICE void wait_for_barriers() { sync_threads<2, kGroupThreads + kWarpSize>(); }

// A lane's place in the operands of a product.
FMLA_DEVICE int quad() { return lane_id() / 4; }
FMLA_DEVICE int in_quad() { return lane_id() % 4; }

// Every query has as many: entries beyond a list's length are absent tokens.
FMLA_DEVICE int query_tiles(const Arguments& args) {
  return args.common_cost.value - args.sharing.request_cost;
}

FMLA_DEVICE bool is_before(Cut cut, Cut end) {
  return cut.request < end.request || (cut.request == end.request && cut.tile < end.tile);
}

// The rows of one query that a block takes.
struct Heads {
  Request request;
  int first, count;  // of the whole query

  FMLA_DEVICE Row row(int index) const {
    return Row(request.batch, request.first_query, first + index, first + index < count);
  }
};

// A block's tiles of one query.
struct Piece {
  Heads heads;
  int tiles, slot;  // of the partial result, or Partials::kWhole
};

template <class Visit>
FMLA_DEVICE void for_each_piece(const Arguments& args, const Place& place, const Share& share,
                                Visit visit) {
  for (Cut at = share.begin; is_before(at, share.end); at = {at.request + 1, 0}) {
    const bool begins = at.tile == 0, ends = at.request != share.end.request;
    visit(Piece{{args.source.request(at.request), place.first_row, args.results.q.group},
                (ends ? query_tiles(args) : share.end.tile) - at.tile,
                begins && ends ? Partials::kWhole : Partials::slot(blockIdx.x, begins)});
  }
}

}  // namespace fmla::lockstep
