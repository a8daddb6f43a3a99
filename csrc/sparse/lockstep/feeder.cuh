// The warpgroup that copies the block's tiles.
#pragma once

#include "common/loop/staging.cuh"
#include "sparse/lockstep/block.cuh"

namespace fmla::lockstep {

template <class Shape>
class Feeder {
 public:
  FMLA_DEVICE Feeder(const Arguments& args, Memory<Shape>& memory, const Share& share)
      : args_(args),
        memory_(memory),
        next_(share.begin),
        end_(share.end),
        is_long_(share.length > kStages),
        warp_(warp_id() % kGroupWarps) {}

  FMLA_DEVICE void run() {
    const Position first = advance();
    wait_for_previous_kernel();
    Entry entry = read(first);
    wait_for_barriers();
    for (Cursor<kStages> cursor; entry.in_share; cursor.advance()) {
      const Position next = advance();
      const Token token =
          args_.source.lists[entry.in_extra].locate(entry.index < entry.length ? entry.slot : -1);
      entry = read(next);  // behind the copies, it would wait until they had landed
      copy(token, cursor, !entry.in_share);
    }
  }

  // The first tile, or two of a long share, while the kernel before is ending. That may still
  // change the list, so this is only a hint.
  FMLA_DEVICE void prefetch() const {
    const int ahead = lane_id() / kWarpTokens;
    const Position at = position_in(next_.tile + ahead);
    const bool wanted = at.entry && (is_long_ || !ahead);
    const Token token = args_.source.lists[at.in_extra].locate(wanted ? load_early(*at.entry) : -1);
    if (token.present && reinterpret_cast<uintptr_t>(token.address) % 16 == 0)
      prefetch_bytes(token.address, Storage::kBytes, args_.policy);
    sync_warp();
  }

 private:
  using Storage = typename Shape::Storage;

  // Of this lane's token of a tile. Lists are chosen by index and not by a branch.
  struct Position {
    bool in_share, in_extra;
    int batch, index;
    const int32_t* entry;  // null beyond the lists
  };

  struct Entry {
    bool in_share, in_extra;
    int index, length, slot;
  };

  FMLA_DEVICE Position advance() {
    const Position position = position_in(next_.tile);
    if (++next_.tile == query_tiles(args_)) next_ = {next_.request + 1, 0};
    return position;
  }

  // Within the request of the next tile.
  FMLA_DEVICE Position position_in(int tile) const {
    const int token = tile * kTileTokens + warp_ * kWarpTokens + lane_id() % kWarpTokens;
    const int in_main = args_.source.lists[0].selection.topk;
    const bool in_share = is_before(next_, end_), in_extra = token >= in_main;
    const SelectedTokens::List& list = args_.source.lists[in_extra];
    const Request request = args_.source.request(next_.request);
    const int index = in_extra ? token - in_main : token;
    const int32_t* const entry = list.entry(list.row(request), index);
    return {in_share, in_extra, request.batch, index,
            in_share && index < list.selection.topk ? entry : nullptr};
  }

  // Neither load waits for the other, or is needed yet.
  FMLA_DEVICE Entry read(const Position& at) const {
    Entry entry{at.in_share, at.in_extra, at.index, INT_MAX, -1};
    if (at.entry) {
      entry.slot = load_global(at.entry);
      entry.length =
          element_or(args_.source.lists[at.in_extra].selection.lengths, at.batch, INT_MAX);
    }
    return entry;
  }

  FMLA_DEVICE void copy(const Token& token, Cursor<kStages> cursor, bool last) {
    const int stage = cursor.stage();
    const uint32_t present = lanes_where(token.present);
    const uint32_t rows = memory_.tiles[stage].address(warp_ * kWarpTokens);
    memory_.drained[stage].wait(cursor.phase() ^ 1);
    // Two tiles are in flight, but the first should come soon and the last alone.
    const bool patient = cursor.count < 2 ? !last && warp_ >= kGroupWarps / 2 : last;
    pace(memory_.filled, cursor, patient);

    Barrier& landed = memory_.filled[stage];
    gather_scales<Storage>(rows, token);
    const int bytes =
        stage_tokens<Storage, Storage::kBytes>(rows, token, present, landed, args_.policy);
    if (elect_lane()) memory_.present[cursor.count % (2 * kStages)][warp_] = present;
    announce(landed, bytes);
  }

  const Arguments& args_;
  Memory<Shape>& memory_;
  Cut next_;
  const Cut end_;
  const bool is_long_;
  const int warp_;
};

}  // namespace fmla::lockstep
