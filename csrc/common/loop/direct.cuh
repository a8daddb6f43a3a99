// The narrow loop over 8-bit and packed caches. Memory bounds it, closely followed by the scorer.
//
// Expanding a tile in shared memory, as the wide loop does, moves 316 KiB through it: 2,500 cycles,
// where the tile arrives in 1,900. Here the ring holds tokens as they are stored, and the scorer
// and the value warps each widen what they need in registers, as the A operand of their products.
// Block scales go on the float32 partial sums of Q K^T, so scores are exact.
// P V waits for its turn, as in the wide loop, so that it never holds up the scorer's products.
#pragma once

#include "common/loop/widening_output.cuh"

namespace fmla {

template <class Storage_, int kRows_>
struct Direct : NarrowLayout<Storage_, kRows_> {
  using Layout = NarrowLayout<Storage_, kRows_>;
  using Storage = Storage_;
  using Layout::kChunks, Layout::kRows, Layout::kThreadRows, Layout::index, Layout::long_index;
  static constexpr int kUpperStages = 4, kQueryBuffers = 1;
  static constexpr bool kDirect = true, kTakesTurns = true, kLowerFirst = false;
  static constexpr int kLoaderRegisters = 40;
  static constexpr int kValueRegisters = Storage::kBlockScaled ? 136 : 144;
  static constexpr int kScoreRegisters = 512 - kLoaderRegisters - 2 * kValueRegisters;

  struct Buffers {
    LowerSlab<kRows> lower_queries[1];
    // Queries meet bfloat16 channels as bfloat16. One more chunk has the rest of float16 ones.
    Slab<kRows, kChunks - kHalfChunks + Storage::kBlockScaled> upper_queries[1];
    ValueFactors<Storage> factors[kValueWarps];
  };

  struct Stage {
    Slab<kRows, 1> weights;
    StagedTile tokens;

    FMLA_DEVICE auto along_weights() const { return weights.along_channels(); }
    FMLA_DEVICE uint32_t codes(Half half, int piece, int first_token, int chunk) const {
      return tokens.address(first_token + lane_id()) + (half * kHalfChunks + chunk) * 64 +
             piece * 16;
    }
  };

  struct Stages {
    Stage stages[kUpperStages];
    FMLA_DEVICE auto weights(int stage) const { return stages[stage].weights.view(); }
  };

  class Scores : public Layout::Scores {
   public:
    template <class Issued, class Meanwhile>
    FMLA_DEVICE void compute(Buffers& buffers, Stage& stage, Format format, Dtype dtype,
                             Issued issued, Meanwhile meanwhile) {
      with_code<Storage>(format, [&]<class Code>(Code) {
        compute_as<Code>(buffers, stage, dtype, [&] { issued(), meanwhile(); });
      });
    }

   private:
    using Layout::Scores::s_;
    static constexpr int kLag = 2;  // chunks whose products are in flight while one is widened

    // A lane gets 4 neighbouring codes of every 16, which widen_queries has matched in Q.
    template <class Code, class Issued>
    FMLA_DEVICE void compute_as(Buffers& buffers, Stage& stage, Dtype dtype, Issued issued) {
      const int warp = threadIdx.x / kWarpSize % kGroupWarps;
      const uint32_t keys = stage.tokens.address(16 * warp + lane_id() % 16) + lane_id() / 16 * 16;
      const auto read = [&](int chunk, uint4(&codes)[2]) {
        for (int i = 0; i < 2; ++i) codes[i] = load_matrices(keys + chunk * 64 + i * 32);
      };
      const AlongChannels lower = buffers.lower_queries[0].along_channels().fresh(),
                          upper = buffers.upper_queries[0].along_channels().fresh();
      uint4 codes[Storage::kCodeChunks][2];
      read(0, codes[0]);

      // Partial sums by scale; the last belongs to the bfloat16 channels.
      constexpr int kGroups = Storage::kScales + 1;
      constexpr auto group_of = [](int chunk) {
        if constexpr (!Storage::kBlockScaled) return 0;
        return chunk < Storage::kCodeChunks ? chunk / Storage::kScaleChunks : kGroups - 1;
      };
      float partial[kGroups][kRows / 2], scales[2][kGroups];
      // With one group, odd steps have a sum of their own: a product would wait for the one before.
      float odd[kRows / 2];
      const auto fold = [&](int group) {
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) {
          const float x =
              partial[group][i] * (group < Storage::kScales ? scales[i / 2 % 2][group] : 1);
          s_[i] = group ? s_[i] + x : x;
        }
        pin(s_);
      };
      if constexpr (Storage::kBlockScaled) {
        for (int half = 0; half < 2; ++half) {
          Storage::read_scales(stage.tokens.address(long_index(half)), scales[half]);
        }
      }

      unrolled<kChunks>([&]<int kChunk>() {
        uint4 a[kChunkSteps];
        if constexpr (kChunk < Storage::kCodeChunks) {
          if constexpr (kChunk + 1 < Storage::kCodeChunks) read(kChunk + 1, codes[kChunk + 1]);
#pragma unroll
          for (int step = 0; step < kChunkSteps; ++step) {
            const uint4 c = codes[kChunk][step / 2];
            const uint4 v = step % 2 ? widen_8<Code>(c.z, c.w) : widen_8<Code>(c.x, c.y);
            a[step] = {v.x, v.z, v.y, v.w};
          }
        } else if constexpr (Storage::kBlockScaled) {
#pragma unroll
          for (int step = 0; step < kChunkSteps; ++step) {
            a[step] = load_matrices(keys + Storage::kRopeAt + step * kStepBytes);
          }
        }

        const AlongChannels queries =
            (kChunk < kHalfChunks ? lower : upper + -kRopeOffset) + kChunk * kAtomBytes;
        constexpr int kGroup = group_of(kChunk);
        pin(a);
        begin_products();
        constexpr bool kContinues = kChunk && group_of(kChunk - 1) == kGroup;
        constexpr bool kTwoSums = !Storage::kBlockScaled;
        auto& second = kTwoSums ? odd : partial[kGroup];
        using Number = std::conditional_t<(kChunk < Storage::kCodeChunks), Float16, Bfloat16>;
        multiply<Number, kContinues>(partial[kGroup], a[0], queries);
        multiply<Number, kContinues || !kTwoSums>(second, a[1], queries + kStepBytes);
        multiply<Number>(partial[kGroup], a[2], queries + 2 * kStepBytes);
        multiply<Number>(second, a[3], queries + 3 * kStepBytes);
        commit_products();
        if (kChunk == Storage::kCodeChunks && dtype == Dtype::kFloat16) {
          begin_products();
#pragma unroll
          for (int step = 0; step < kChunkSteps; ++step) {
            multiply<Bfloat16>(partial[kGroup], a[step], queries + step_offset(kChunkSteps + step));
          }
          commit_products();
        }

        if constexpr (constexpr int kDone = kChunk - kLag; kDone >= 0 && kChunk + 1 < kChunks) {
          if constexpr (group_of(kDone) != group_of(kDone + 1)) {
            wait_products<kLag>(partial[group_of(kDone)]);
            fold(group_of(kDone));
          } else {
            wait_products<kLag>();
          }
        }
      });
      issued();
#pragma unroll
      for (int group = group_of(kChunks - 1 - kLag); group < kGroups; ++group) {
        wait_products<0>(partial[group]);
        fold(group);
      }
      if constexpr (!Storage::kBlockScaled) {
        pin(odd);
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) s_[i] += odd[i];
      }
    }
  };

  using Output = WideningOutput<Storage, kRows, Stage, 1>;
};

}  // namespace fmla
