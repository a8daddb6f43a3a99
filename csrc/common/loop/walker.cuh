// What the kinds of loader warpgroup share: the walk over the block's tiles, and their notes.
// Lanes t and t + 16 of a warp find its token t.
#pragma once

#include "common/loop/queries.cuh"
#include "common/loop/start.cuh"

namespace fmla {

template <class Loop, class Source>
class Walker {
 public:
  FMLA_DEVICE Walker(const LoopArguments<Source>& arguments, BlockMemory<Loop>& memory)
      : args_(arguments), memory_(memory), warp_(warp_id() % kGroupWarps) {}

 protected:
  static constexpr bool kRoomy = Loop::kLoaderRegisters > 64;

  // The first warp brings its lanes' `guess_own_tokens`.
  FMLA_DEVICE void start(uint32_t own_tokens) {
    if constexpr (Source::kMayGuess) {
      if (is_share_guessed(args_)) return start_from_guess(own_tokens);
    }
    memory_.found.wait(0);
    enter_share([&](int request) { return args_.source.segment(request); });
  }

  FMLA_DEVICE bool more() const { return tile_ >= 0; }

  // Finds this lane's token of the next tile, writes the tile's note, and moves on.
  FMLA_DEVICE Token take(TileNote& note, uint32_t& present) {
    const Segment segment = current_segment();
    const Token token =
        args_.source.locate(segment, token_index(), entry_, memory_.place.cache_head);
    present = lanes_where(token.present);
    const bool impossible = any_lane(token.impossible),
               last = any_lane(tile_ + 1 == segment.end_tile);
    if (elect_lane()) {
      note.present_in_warp[warp_] = present;
      note.impossible_in_warp[warp_] = impossible;
      if (warp_ == 0) {
        note.visible = segment.visible - tile_ * kTileTokens;
        note.last = last;
        if (last) note.destination = memory_.segments[warp_].destination;
      }
    }
    ++tile_;
    if (last) {
      ++request_;
      enter(0, [&](int request) { return args_.source.segment(request); });
    }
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
    drained<kHalf>().wait(last_use<kHalf>());
  }

  template <Half kHalf>
  FMLA_DEVICE bool is_stage_free() {
    return drained<kHalf>().has_completed(last_use<kHalf>());
  }

  FMLA_DEVICE void wait_for_query_buffer(int request) const {
    memory_.ring.queries_used.wait((segment_of(request) + 1) % 2);
  }

  // Where this lane begins to copy the four of the warp's tokens from `first` on.
  static FMLA_DEVICE const std::byte* source_of(const Token& token, int first) {
    return pointer_from_lane(token.address, first + lane_id() / 8) + lane_id() % 8 * 16;
  }

  // Copies kBytes of those tokens, with zeros in place of absent ones.
  template <int kBytes, class Target>
  FMLA_DEVICE void gather(const Target& slab, int first, const std::byte* source,
                          uint32_t present) const {
    const int row = first + lane_id() / 8, piece = lane_id() % 8;
    const uint32_t target = slab.piece(warp_ * kWarpTokens + row, piece);
#pragma unroll
    for (int chunk = 0; chunk * kChunkBytes < kBytes; ++chunk) {
      if ((chunk + 1) * kChunkBytes > kBytes && piece * 16 >= kBytes % kChunkBytes) continue;
      copy_async(target + chunk * kAtomBytes, source + chunk * kChunkBytes, present >> row & 1);
    }
  }

  // Has the copy engine fetch eight of the warp's tokens, which lie together.
  template <Half kHalf>
  FMLA_DEVICE void load_box(const Token& token, int first, uint32_t target, const Barrier& landed) {
    const BoxOrigin origin{from_lane(token.offset, first), memory_.place.cache_head,
                           from_lane(token.page, first)};
    if (elect_lane()) copy_box(target, args_.source.maps[kHalf], origin, landed, args_.policy);
  }

  template <Half kHalf>
  FMLA_DEVICE void hand_over_copies(int engine_bytes) {
    announce(filled<kHalf>(), engine_bytes);
    cursor<kHalf>().advance();
  }

  FMLA_DEVICE QueryRows<Loop> query_rows(int request) const {
    return {args_.results, memory_.place, args_.source.request(args_.request_at(request))};
  }

  const LoopArguments<Source>& args_;
  BlockMemory<Loop>& memory_;
  const int warp_;
  Cursor<Loop::kUpperStages> upper_;
  Cursor<kLowerStages> lower_;
  int request_;  // of the next tile

 private:
  template <Half kHalf>
  FMLA_DEVICE const Barrier& drained() {
    return memory_.ring.drained[kHalf][cursor<kHalf>().stage()];
  }

  // The phase in which the next stage was filled before.
  template <Half kHalf>
  FMLA_DEVICE int last_use() {
    return cursor<kHalf>().phase() ^ 1;
  }

  // The guess is checked while the first page ids are on their way. A second one is always right.
  FMLA_DEVICE void start_from_guess(uint32_t own_tokens) {
    while (true) {
      if (warp_ == 0) {
        const auto [share, first_length] = guess_share(args_, memory_.place.part, own_tokens);
        if (lane_id() == 0) memory_.share = share, memory_.first_length = first_length;
      }
      sync_load_group();
      enter_share([&](int request) { return args_.source.segment(request, memory_.first_length); });
      const uint32_t guessed = own_tokens;
      if (warp_ == 0) own_tokens = guess_own_tokens(args_);
      if (!any_lane(any_loader(own_tokens != guessed))) break;
    }
    memory_.found.arrive_if(threadIdx.x == 0);
  }

  template <class Describe>
  FMLA_DEVICE void enter_share(Describe describe) {
    request_ = uniform(memory_.share.begin.request);
    enter(uniform(memory_.share.begin.tile), describe);
    wait_for_previous_kernel();  // a known or a guessed share is in before that
    look_up();
  }

  // `describe(request)` gives the Segment of a whole request.
  template <class Describe>
  FMLA_DEVICE void enter(int tile, Describe describe) {
    const Cut begin = memory_.share.begin, end = memory_.share.end;
    tile_ = any_lane(request_ >= end.request + (end.tile > 0)) ? -1 : tile;
    if (!more()) return;
    Segment segment;
    if (args_.listing.pieces) {
      const ListedPiece piece = args_.piece_at(request_, memory_.place);
      segment = args_.source.segment(piece.request);
      segment.destination.slot = piece.slot;
      segment.end_tile = piece.end_tile;
      tile_ = uniform(piece.first_tile);
    } else {
      segment = describe(request_);
      const bool begins = request_ != begin.request || begin.tile == 0,
                 ends = request_ != end.request;
      segment.destination.slot =
          begins && ends ? Partials::kWhole : Partials::slot(blockIdx.x, begins);
      if constexpr (Source::kFolds) segment.destination.slot = args_.source.slot(request_);
      segment.end_tile = ends ? tiles_of(segment.length) : end.tile;
    }
    sync_warp();
    if (elect_lane()) memory_.segments[warp_] = segment;
    sync_warp();
    if constexpr (kRoomy) segment_ = segment;
  }

  // A read of shared memory queues behind the copies and the products, so they go together.
  FMLA_DEVICE Segment current_segment() const {
    if constexpr (kRoomy) return segment_;
    const uint32_t parked = shared_address(&memory_.segments[warp_].length);
    const uint4 words[] = {load_shared(parked), load_shared(parked + sizeof(uint4))};
    Segment segment{};  // without its destination
    static_assert(offsetof(Segment, length) + sizeof(words) == sizeof(Segment));
    memcpy(&segment.length, words, sizeof(words));
    return segment;
  }

  // Starts the load of this lane's page id or slot. Loads return in order, so this goes ahead of
  // the copies of the tile before: behind them, it would wait until they had all landed.
  FMLA_DEVICE void look_up() {
    const Segment segment = current_segment();
    entry_ = -1;
    if (more() && token_index() < segment.length)
      entry_ = load_global(args_.source.entry(segment, token_index()));
  }

  FMLA_DEVICE int token_index() const {
    return tile_ * kTileTokens + warp_ * kWarpTokens + fresh_lane_id() % kWarpTokens;
  }

  int tile_;  // the next one, or -1 past the end of the share
  int entry_;
  Segment segment_;
};

}  // namespace fmla
