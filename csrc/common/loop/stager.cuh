// The loader warpgroup that copies encoded tokens as they are stored, and does nothing else.
#pragma once

#include "common/loop/staging.cuh"
#include "common/loop/walker.cuh"

namespace fmla {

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
      pace();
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
    return stage_tokens<Storage, kBytes>(rows, token, present, landed, args_.policy);
  }

 private:
  // A long stream of boxes does need two tiles in flight. With 64 rows the products set the pace,
  // once the first tiles have come one by one.
  FMLA_DEVICE void pace() const {
    const auto& filled = memory_.ring.filled[kUpper];
    if constexpr (Loop::kRows < 64) {
      const bool is_long = Source::kMayHaveBoxes && memory_.share.length > 2 * Loop::kUpperStages;
      fmla::pace(filled, upper_, warp_ >= kGroupWarps / 2 && !is_long);
    } else if (upper_.count < Loop::kUpperStages) {
      fmla::pace(filled, upper_, true);
    }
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
      this->template gather<Storage::kBytes>(slab, pass, this->source_of(token, pass), present);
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
