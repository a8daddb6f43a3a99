// The loader warpgroup walks the block's share and fills the ring. Each warp looks after 16 rows
// of every tile. Eight tokens that are all present and lie together go as one box of the copy
// engine; any others are gathered 16 bytes a thread, with zeros in place of absent ones.
#pragma once

#include "common/loop/block.cuh"

namespace fmla {

template <class Loop, class Source>
class Loader {
 public:
  FMLA_DEVICE Loader(const LoopArguments<Source>& arguments, BlockMemory<Loop>& memory)
      : args_(arguments), memory_(memory), warp_(warp_id() % kGroupWarps) {}

  FMLA_DEVICE void run() {
    for (int segment = 0; segment < uniform(memory_.share.segments()); ++segment) {
      load_segment(segment);
    }
    // The other block of a cluster signals into this one's memory until the ring is empty.
    if (args_.cluster > 1) {
      for (int i = 0; i < Loop::kUpperStages; ++i, upper_.advance()) wait_for_stage<kUpper>();
      for (int i = 0; i < kLowerStages; ++i, lower_.advance()) wait_for_stage<kLower>();
    }
  }

 private:
  static constexpr int kWarpRows = kTileTokens / kGroupWarps;
  static constexpr int kPassRows = kWarpSize / 8;  // 8 lanes copy one row's chunk

  FMLA_DEVICE void load_segment(int segment) {
    const Share& share = memory_.share;
    const int request = uniform(share.begin.request) + segment;
    const int length = uniform(args_.source.length(request));
    const int begin = segment == 0 ? uniform(share.begin.tile) : 0;
    const int end = uniform(request == share.end.request ? share.end.tile : tiles_of(length));

    if constexpr (Loop::kQueriesInRing) {
      wait_for_stage<kUpper>();
      load_queries<kUpper>(request, memory_.upper[upper_.stage]);
      hand_over<kUpper>(0);
    }
    for (int tile = begin; tile < end; ++tile) {
      const int token = tile * kTileTokens + warp_ * kWarpRows + lane_id() % kWarpRows;
      const Token found = args_.source.find(request, token, length);
      const uint32_t present = lanes_where(found.present());
      const bool pf = args_.source.boxes && lane_id() < 16 && lane_id() % 8 == 0 && found.present() && (args_.cluster == 1 || lane_id() / 8 == blockIdx.x % 2);
      if (pf && (args_.tune & 4)) {
          prefetch_box(args_.source.maps[1], {found.offset, memory_.place.cache_head, found.page});
          prefetch_box(args_.source.maps[0], {found.offset, memory_.place.cache_head, found.page});
      }

      wait_for_stage<kUpper>();
      int box_bytes = load_tokens<kUpper>(found, present, memory_.upper[upper_.stage]);
      if (pf && (args_.tune & 256)) prefetch_box(args_.source.maps[0], {found.offset, memory_.place.cache_head, found.page});
      if constexpr (!Loop::kQueriesInRing) {
        // The buffers' last user is two segments back, so its tiles have left the ring.
        if (tile == begin) {
          load_queries<kUpper>(request, memory_.buffers.upper_queries[segment % 2]);
          load_queries<kLower>(request, memory_.buffers.lower_queries[segment % 2]);
        }
      }
      const bool impossible = any_lane(found.impossible());
      TileNote& note = memory_.ring.notes[upper_.stage];
      if (lane_id() == 0) {
        note.present_in_warp[warp_] = present;
        note.impossible_in_warp[warp_] = impossible;
        if (warp_ == 0) {
          note.request = args_.source.request(request);
          note.visible = args_.source.visible(note.request, length) - tile * kTileTokens;
          note.last = tile + 1 == end;
          const bool whole = begin == 0 && request != share.end.request;
          note.slot = whole ? Partials::kWhole : Partials::slot(blockIdx.x, begin == 0);
        }
      }
      hand_over<kUpper>(box_bytes);

      wait_for_stage<kLower>();
      box_bytes = load_tokens<kLower>(found, present, memory_.lower[lower_.stage]);
      if constexpr (Loop::kQueriesInRing) {
        if (tile == begin) {
          memory_.ring.queries_used.wait((segment + 1) % 2);
          load_queries<kLower>(request, memory_.buffers.lower_queries[0]);
        }
      }
      hand_over<kLower>(box_bytes);
    }
  }

  template <Half kHalf>
  FMLA_DEVICE auto& cursor() {
    if constexpr (kHalf == kUpper) {
      return upper_;
    } else {
      return lower_;
    }
  }

  template <Half kHalf>
  FMLA_DEVICE Barrier& filled() {
    return memory_.ring.filled[kHalf][cursor<kHalf>().stage];
  }

  template <Half kHalf>
  FMLA_DEVICE void wait_for_stage() {
    memory_.ring.drained[kHalf][cursor<kHalf>().stage].wait(cursor<kHalf>().phase ^ 1);
  }

  template <Half kHalf>
  FMLA_DEVICE void hand_over(int box_bytes) {
    filled<kHalf>().arrive_after_copies();
    if (lane_id() == 0) filled<kHalf>().arrive_expecting(box_bytes);
    cursor<kHalf>().advance();
  }

  // Copies this lane's 16 bytes of each of kChunks chunks.
  template <int kChunks>
  static FMLA_DEVICE void gather(uint32_t target, const void* source, bool live) {
    const std::byte* const bytes = static_cast<const std::byte*>(source) + lane_id() % 8 * 16;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      copy_async(target + chunk * kAtomBytes, bytes + chunk * kChunkBytes, live);
    }
  }

  template <Half kHalf, class Target>
  FMLA_DEVICE void load_queries(int request, const Target& slab) const {
    const Results& r = args_.results;
#pragma unroll 1
    for (int i = threadIdx.x % kGroupThreads / 8; i < Loop::kRows; i += kGroupWarps * kPassRows) {
      const Row row = r.grid.row(memory_.place, args_.source.request(request), i);
      const uint32_t target = slab.piece(i, lane_id() % 8);
      const uint16_t* const nope = row.in(r.q.nope);
      gather<kHalfChunks>(target, nope + kHalf * kValueWidth / 2, row.live);
      if constexpr (kHalf == kUpper && Loop::kChunks > kValueChunks) {
        gather<1>(target + kRopeOffset, row.in(r.q.rope), row.live);
      }
      // The lower half is loaded at the last moment, so it had better be in L2.
      if (kHalf == kUpper && Loop::kQueriesInRing && row.live) {
        prefetch_line(nope + lane_id() % 8 * 32);
      }
    }
  }

  // Returns the bytes that the copy engine will deliver for this warp.
  template <Half kHalf, class Target>
  FMLA_DEVICE int load_tokens(Token found, uint32_t present, const Target& slab) {
    constexpr int kChunks = kHalf == kUpper ? Loop::kChunks - kHalfChunks : kHalfChunks;
    const Source& source = args_.source;
    const int head = memory_.place.cache_head;
    int box_bytes = 0;
#pragma unroll 1
    for (int first = 0; first < kWarpRows; first += 8) {
      if (source.boxes && (present >> first & 0xff) == 0xff) {
        box_bytes += kChunks * kAtomBytes;
        const BoxOrigin origin{from_lane(found.offset, first), head, from_lane(found.page, first)};
        const uint32_t target = slab.piece(warp_ * kWarpRows + first, 0);
        const CUtensorMap& map = source.maps[kHalf];
        if (args_.cluster == 1) {
          if (elect_lane()) copy_box(target, map, origin, filled<kHalf>(), source.policy);
        } else if (first / 8 == blockIdx.x % 2) {
          if (elect_lane()) copy_box_to_pair(target, map, origin, filled<kHalf>(), source.policy);
        }
        continue;
      }
#pragma unroll 1
      for (int pass = first; pass < first + 8; pass += kPassRows) {
        const int row = pass + lane_id() / 8;
        const Token token{from_lane(found.page, row), from_lane(found.offset, row)};
        gather<kChunks>(slab.piece(warp_ * kWarpRows + row, lane_id() % 8),
                        source.address(token, head) + kHalf * kHalfChunks * kChunkBytes,
                        token.present());
      }
    }
    return box_bytes;
  }

  const LoopArguments<Source>& args_;
  BlockMemory<Loop>& memory_;
  const int warp_;
  Cursor<Loop::kUpperStages> upper_;
  Cursor<kLowerStages> lower_;
};

}  // namespace fmla
