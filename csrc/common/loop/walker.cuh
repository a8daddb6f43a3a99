// What the two kinds of loader warpgroup share: the walk over the block's tiles, the queries and
// the notes. Each warp looks after 16 tokens of every tile, token t in lanes t and t + 16.
#pragma once

#include "common/loop/block.cuh"

namespace fmla {

template <class Loop, class Source>
class Walker {
 public:
  FMLA_DEVICE Walker(const LoopArguments<Source>& arguments, BlockMemory<Loop>& memory)
      : args_(arguments), memory_(memory), warp_(warp_id() % kGroupWarps) {}

 protected:
  static constexpr int kWarpRows = kTileTokens / kGroupWarps;
  static constexpr int kPassRows = kWarpSize / 8;  // 8 lanes copy 128 bytes of one row

  FMLA_DEVICE void start() {
    request_ = uniform(memory_.share.begin.request);
    enter(uniform(memory_.share.begin.tile));
    look_up();
  }

  FMLA_DEVICE bool more() const { return tile_ >= 0; }

  // Finds this lane's token of the next tile, writes the tile's note, and moves on.
  FMLA_DEVICE Token take(TileNote& note, uint32_t& present) {
    const Segment& segment = memory_.segments[warp_];
    const Token token = args_.source.locate(segment, token_index(), entry_, memory_.place.cache_head);
    present = lanes_where(token.present);
    const bool impossible = any_lane(token.impossible), last = any_lane(tile_ + 1 == segment.end_tile);
    if (elect_lane()) {
      note.present_in_warp[warp_] = present;
      note.impossible_in_warp[warp_] = impossible;
      if (warp_ == 0) {
        note.visible = segment.visible - tile_ * kTileTokens;
        note.destination = segment.destination;
        note.last = last;
      }
    }
    ++tile_;
    if (last) ++request_, enter(0);
    look_up();
    return token;
  }

  FMLA_DEVICE int segment_of(int request) const { return request - memory_.share.begin.request; }

  template <Half kHalf>
  FMLA_DEVICE auto& cursor() {
    if constexpr (kHalf == kUpper) {
      return upper_;
    } else {
      return lower_;
    }
  }

  template <Half kHalf>
  FMLA_DEVICE auto& slab() {
    if constexpr (kHalf == kUpper) {
      return memory_.upper[upper_.stage()];
    } else {
      return memory_.lower[lower_.stage()];
    }
  }

  template <Half kHalf>
  FMLA_DEVICE Barrier& filled() {
    return memory_.ring.filled[kHalf][cursor<kHalf>().stage()];
  }

  template <Half kHalf>
  FMLA_DEVICE void wait_for_stage() {
    memory_.ring.drained[kHalf][cursor<kHalf>().stage()].wait(cursor<kHalf>().phase() ^ 1);
  }

  FMLA_DEVICE void wait_for_query_buffer(int request) const {
    memory_.ring.queries_used.wait((segment_of(request) + 1) % 2);
  }

  // Visits this lane's rows of the queries with (row of the block, the row in the tensors).
  template <class Visit>
  FMLA_DEVICE void for_each_query_row(int request_index, Visit visit) const {
    const Request request = args_.source.request(request_index);
#pragma unroll 1
    for (int i = warp_ * kPassRows + fresh_lane_id() / 8; i < Loop::kRows; i += kGroupWarps * kPassRows) {
      visit(i, args_.results.grid.row(memory_.place, request, i));
    }
  }

  template <Half kHalf, class Target>
  FMLA_DEVICE void load_queries(int request, const Target& slab) const {
    const Queries& q = args_.results.q;
    for_each_query_row(request, [&](int i, const Row& row) {
      const uint32_t target = slab.piece(i, fresh_lane_id() % 8);
      copy_query<kHalfChunks>(target, q.nope, row, kHalf * kValueWidth / 2);
      if constexpr (kHalf == kUpper && Loop::kChunks > kValueChunks) {
        copy_query<1>(target + kRopeOffset, q.rope, row, 0);
      }
    });
  }

  // For queries that can only be loaded at the last moment.
  FMLA_DEVICE void prefetch_queries(int request) const {
    const Queries& q = args_.results.q;
    for_each_query_row(request, [&](int, const Row& row) {
      if (!row.live) return;
      prefetch_line(query_channel(q.nope, row, fresh_lane_id() % 8 * 64));
      if (Loop::kChunks > kValueChunks) prefetch_line(query_channel(q.rope, row, 0));
    });
  }

  static FMLA_DEVICE const std::byte* address_from_lane(const Token& token, int lane) {
    return reinterpret_cast<const std::byte*>(
        from_lane(reinterpret_cast<uint64_t>(token.address), lane));
  }

  const LoopArguments<Source>& args_;
  BlockMemory<Loop>& memory_;
  const int warp_;
  Cursor<Loop::kUpperStages> upper_;
  Cursor<kLowerStages> lower_;
  int request_;  // of the next tile

 private:
  FMLA_DEVICE void enter(int tile) {
    const Cut begin = memory_.share.begin, end = memory_.share.end;
    tile_ = any_lane(request_ >= end.request + (end.tile > 0)) ? -1 : tile;
    if (!more()) return;
    Segment segment = args_.source.segment(request_);
    const bool begins = request_ != begin.request || begin.tile == 0, ends = request_ != end.request;
    segment.destination.slot = begins && ends ? Partials::kWhole : Partials::slot(blockIdx.x, begins);
    segment.end_tile = ends ? tiles_of(segment.length) : end.tile;
    sync_warp();
    if (elect_lane()) memory_.segments[warp_] = segment;
    sync_warp();
  }

  // Starts the load of this lane's page id or slot. Loads return in order, so this goes ahead of
  // the copies of the tile before: behind them, it would wait until they had all landed.
  FMLA_DEVICE void look_up() {
    const Segment& segment = memory_.segments[warp_];
    entry_ = -1;
    if (more() && token_index() < segment.length) entry_ = load_global(args_.source.entry(segment, token_index()));
  }

  FMLA_DEVICE int token_index() const {
    return tile_ * kTileTokens + warp_ * kWarpRows + fresh_lane_id() % kWarpRows;
  }

  FMLA_DEVICE bool byte_queries() const {
    return Loop::Storage::kEncoded && args_.results.q.dtype == Dtype::kE4m3;
  }

  FMLA_DEVICE const std::byte* query_channel(const RowTensor<const void>& t, const Row& row,
                                             int channel) const {
    return static_cast<const std::byte*>(t.data) + (row.offset(t) + channel) * (byte_queries() ? 1 : 2);
  }

  // Copies this lane's 8 channels of each of kChunks chunks.
  template <int kChunks>
  FMLA_DEVICE void copy_query(uint32_t target, const RowTensor<const void>& t, const Row& row,
                              int first_channel) const {
    const std::byte* const source = query_channel(t, row, first_channel + fresh_lane_id() % 8 * 8);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (byte_queries()) {
        copy_async_8(target + chunk * kAtomBytes, source + chunk * 64, row.live);
      } else {
        copy_async(target + chunk * kAtomBytes, source + chunk * kChunkBytes, row.live);
      }
    }
  }

  int tile_;  // the next one, or -1 past the end of the share
  int entry_;
};

}  // namespace fmla
