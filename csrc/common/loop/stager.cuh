// Copies of encoded tokens as they are stored, and the loader warpgroup that does nothing else.
#pragma once

#include "common/loop/walker.cuh"

namespace fmla {

// Gathers bytes kBegin to kEnd of a warp's 16 tokens, eight lanes to a token, into staged rows.
template <class Storage, int kBegin, int kEnd>
FMLA_DEVICE void gather_bytes(uint32_t first_row, const Token& token, uint32_t present) {
  const uint32_t lane = fresh_lane_id(), own = lane % 8 * 16;
#pragma unroll
  for (int pass = 0; pass < kWarpTokens; pass += kPassRows) {
    const uint32_t row = pass + lane / 8, target = first_row + row * kStagedTokenBytes + own;
    const std::byte* const source = pointer_from_lane(token.address, row) + own;
    const bool live = present >> row & 1;
    // Pages of an odd number of 584-byte tokens, if they are not padded.
    const bool unaligned = Storage::kScalesApart && reinterpret_cast<uintptr_t>(source) % 16;
#pragma unroll
    for (int at = kBegin; at < kEnd; at += 128) {
      if (at + 128 > kEnd && at + own >= kEnd) continue;
      if (unaligned) {
        copy_async_8(target + at, source + at, live);
        copy_async_8(target + at + 8, source + at + 8, live);
      } else {
        copy_async(target + at, source + at, live);
      }
    }
  }
}

// Where a page keeps its scales apart, puts each token's behind its data.
template <class Storage>
FMLA_DEVICE void gather_scales(uint32_t first_row, const Token& token) {
  if constexpr (Storage::kScalesApart) {
    const int64_t beyond = int64_t{token.page_size - token.offset} * Storage::kBytes +
                           int64_t{token.offset} * Storage::kScaleBytes;
    if (const uint32_t lane = fresh_lane_id(); lane < kWarpTokens) {
      copy_async_8(first_row + lane * kStagedTokenBytes + Storage::kBytes, token.address + beyond,
                   token.present);
    }
  }
}

template <class Loop, class Source>
class Stager : protected Walker<Loop, Source> {
  using Base = Walker<Loop, Source>;
  using Storage = typename Loop::Storage;

 protected:
  using Base::args_, Base::memory_, Base::warp_, Base::upper_, Base::lower_;

 public:
  using Base::Base;
  static constexpr int kArrivals = kCopyArrivals;

  FMLA_DEVICE void run(uint32_t own_tokens) {
    for (this->start(own_tokens); this->more(); lower_.advance()) {
      const int request = this->request_;
      uint32_t present;
      const Token token = this->take(memory_.ring.note(lower_.count), present);
      if (this->more() && this->request_ != request) this->query_rows(this->request_).prefetch();
      this->template wait_for_stage<kUpper>();
      if constexpr (Loop::kRows < 64) pace();
      this->template hand_over_copies<kUpper>(
          load(memory_.stages[upper_.stage()].tokens, token, present));
    }
  }

 protected:
  // Copies the first kBytes of the warp's tokens. Returns how many the copy engine will deliver.
  template <int kBytes>
  FMLA_DEVICE int stage_bytes(uint32_t rows, const Token& token, uint32_t present,
                              const Barrier& landed) {
    if constexpr (Source::kMayHaveBoxes && kBytes == Storage::kBytes) {
      if (present == kAllLanes && args_.source.boxes) {
#pragma unroll
        for (int first = 0; first < kWarpTokens; first += 8) {
          this->template load_box<kUpper>(token, first, rows + first * kStagedTokenBytes, landed);
        }
        return kWarpTokens * kStagedTokenBytes;
      }
    }
    if (present != kAllLanes || any_lane(reinterpret_cast<uintptr_t>(token.address) % 16)) {
      gather_bytes<Storage, 0, kBytes>(rows, token, present);
      return 0;
    }
#pragma unroll
    for (int row = 0; row < kWarpTokens; ++row) {
      const std::byte* const source = pointer_from_lane(token.address, row);
      if (elect_lane())
        copy_bulk(rows + row * kStagedTokenBytes, source, kBytes, landed, args_.policy);
    }
    return kWarpTokens * kBytes;
  }

 private:
  // Two tiles in flight keep the memory busy. More only delay the first, which the scorer awaits.
  FMLA_DEVICE void pace() const {
    constexpr uint32_t kAhead = 2;
    if (upper_.count < kAhead) return;
    const decltype(upper_) earlier{upper_.count - kAhead};
    memory_.ring.filled[kUpper][earlier.stage()].wait(earlier.phase());
  }

  FMLA_DEVICE int load(const UpperSlab<kTileTokens>& slab, const Token& token, uint32_t present) {
    if (present == kAllLanes && args_.source.boxes) {
      const Barrier& landed = this->template filled<kUpper>();
#pragma unroll
      for (int first = 0; first < kWarpTokens; first += 8) {
        const uint32_t rows = slab.piece(warp_ * kWarpTokens + first, 0);
        this->template load_box<kLower>(token, first, rows, landed);
        if (Storage::kChunks > kValueChunks) {
          this->template load_box<kUpper>(token, first, rows + kRopeOffset, landed);
        }
      }
      return kWarpTokens * kChunkBytes * ((Storage::kChunks + 1) / 2);
    }
#pragma unroll
    for (int pass = 0; pass < kWarpTokens; pass += kPassRows) {
      this->template gather<0, Storage::kBytes>(slab, pass, token, present);
    }
    return 0;
  }

  FMLA_DEVICE int load(const StagedTile& tile, const Token& token, uint32_t present) {
    const uint32_t rows = tile.address(warp_ * kWarpTokens);
    gather_scales<Storage>(rows, token);
    return stage_bytes<Storage::kBytes>(rows, token, present, this->template filled<kUpper>());
  }
};

}  // namespace fmla
