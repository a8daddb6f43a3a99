// The loop for e4m3 queries over an e4m3 cache. With 16 or 32 rows memory bounds it; with 64 the
// scorer does, closely followed by the value warps' widening.
//
// Q K^T runs on the FP8 tensor cores, on tokens as they are stored. P V stays in float16, as in the
// direct loop: weights rounded to FP8 would triple the error.
#pragma once

#include "common/loop/wide_layout.cuh"
#include "common/loop/widening_output.cuh"

namespace fmla {

template <class Storage, int kRows>
using Fp8Layout = std::conditional_t<kRows == 64, WideLayout, NarrowLayout<Storage, kRows>>;

template <class Storage_, int kRows_>
struct Fp8 : Fp8Layout<Storage_, kRows_> {
  using Storage = Storage_;
  using Element = typename Storage::Element;
  static constexpr int kRows = kRows_, kChunks = Storage::kChunks, kUpperStages = 4;
  static constexpr bool kWide = kRows == 64;
  static constexpr bool kQueriesInRing = false, kTakesTurns = kWide, kLowerFirst = false;
  static constexpr bool kDirect = true, kFp8Scores = true;
  static constexpr int kLoaderRegisters = kWide ? 32 : 56, kValueRegisters = kWide ? 176 : 144;
  static constexpr int kScoreRegisters = 512 - kLoaderRegisters - 2 * kValueRegisters;

  // A slab's chunk holds 128 channels here. The last has RoPE, and later the tile's weights.
  struct Buffers {
    UpperSlab<kRows> queries;
  };

  struct Stage {
    UpperSlab<kTileTokens> tokens;

    FMLA_DEVICE auto along_weights() const { return tokens.view(kHalfChunks).along_channels(); }
    FMLA_DEVICE uint32_t codes(Half half, uint32_t piece, int first_token, int chunk) const {
      return (tokens.view(half * kHalfChunks / 2).piece(lane_id(), piece) ^ chunk % 2 * 64) +
             chunk / 2 * kAtomBytes + first_token / 8 * kUpperGroupBytes;
    }
  };

  struct Stages {
    Stage stages[kUpperStages];
    FMLA_DEVICE auto weights(int stage) const { return stages[stage].tokens.view(kHalfChunks); }
  };

  class Scores : public std::conditional_t<kWide, WideLayout::ScoresOf<Storage>,
                                           typename NarrowLayout<Storage, kRows>::Scores> {
   public:
    template <class Issued, class Meanwhile>
    FMLA_DEVICE void compute(Buffers& buffers, Stage& stage, Format, Dtype, Issued issued,
                             Meanwhile meanwhile) {
      const AlongChannels queries = buffers.queries.along_channels(),
                          keys = stage.tokens.along_channels();
      if constexpr (kWide) {
        sum_in_turn(queries, keys, issued, meanwhile);
      } else {
        sum_together(keys, queries, [&] { issued(), meanwhile(); });
      }
    }

   private:
    // The FP8 tensor cores cut a sum to 14 bits at every step, so it is made of kSums short ones.
    static constexpr int kSums = 6, kSteps = 2 * kChunks;

    template <class Issued>
    FMLA_DEVICE void sum_together(AlongChannels keys, AlongChannels queries, Issued issued) {
      float parts[kSums][kRows / 2];
      begin_products();
      unrolled<kSteps>([&]<int kStep>() {
        multiply<E4m3, kStep >= kSums>(parts[kStep % kSums], keys + step_offset(kStep),
                                       queries + step_offset(kStep));
      });
      commit_products();
      issued();
      this->add_up(parts);
    }

    // 64 rows leave registers for only two of them at a time.
    template <class Issued, class Meanwhile>
    FMLA_DEVICE void sum_in_turn(AlongChannels queries, AlongChannels keys, Issued issued,
                                 Meanwhile meanwhile) {
      auto& total = this->sums();
      float parts[2][32];
      const auto issue = [&](float (&d)[32], int sum) {
        const int first = sum * kSteps / kSums;
        multiply<E4m3, false>(d, queries + step_offset(first), keys + step_offset(first));
#pragma unroll
        for (int step = first + 1; step < (sum + 1) * kSteps / kSums; ++step) {
          multiply<E4m3>(d, queries + step_offset(step), keys + step_offset(step));
        }
      };
      const auto add = [&](float (&part)[32]) {
#pragma unroll
        for (int i = 0; i < 32; ++i) total[i] += part[i];
        pin(total);
      };
#pragma unroll
      for (int sum = 1; sum < kSums; ++sum) {
        begin_products();
        if (sum == 1) issue(total, 0);
        issue(parts[sum % 2], sum);
        commit_products();
        if (sum == 1) continue;
        if (sum == 2) meanwhile();  // the first wait is the longest
        if (sum == kSums - 1) issued();
        wait_products<1>(total, parts[(sum - 1) % 2]);
        add(parts[(sum - 1) % 2]);
      }
      wait_products<0>(parts[(kSums - 1) % 2]);
      add(parts[(kSums - 1) % 2]);
    }
  };

  struct Output : WideningOutput<Storage, kRows, Stage, 0> {
    template <class Ready>
    FMLA_DEVICE void accumulate(Buffers& buffers, const Stage& stage, Half half, Format,
                                Ready ready) {
      this->template accumulate_as<E4m3>(buffers, stage, half, ready);
    }
  };
};

}  // namespace fmla
