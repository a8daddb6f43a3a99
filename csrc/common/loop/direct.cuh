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
  static constexpr int kValueRegisters = std::is_same_v<Storage, V32> ? 136 : 144;
  static constexpr int kScoreRegisters = 512 - kLoaderRegisters - 2 * kValueRegisters;
  using Buffers = typename Layout::template BuffersOf<kQueryBuffers>;

  struct Stage {
    Slab<kRows, 1> weights;
    StagedTile tokens;
    // Of block-scaled values: float16 scale / unit by scale and token, in the order of factor_at.
    uint4 factors[std::max(Storage::kScales, 1)][kTileTokens / 8];
    int4 exponents;  // of the largest value that each score warp has
    float inverse_unit;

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

  // A lane of the value warps finds its 16 tokens' factors side by side.
  static FMLA_DEVICE int factor_at(int token) {
    return token % 8 / 2 * 16 + token / 8 * 2 + token % 2;
  }

  class Scores : public Layout::Scores {
   public:
    FMLA_DEVICE void begin_request() { unit_ = unit_exponent(-127); }

    template <class Issued>
    FMLA_DEVICE void compute(Buffers& buffers, Stage& stage, Format format, Issued issued) {
      with_code<Storage>(format,
                         [&]<class Code>(Code) { compute_as<Code>(buffers, stage, issued); });
    }

    // Follows the barrier of the row maxima. Within a request the unit never falls, so what has
    // been summed only ever shrinks.
    FMLA_DEVICE Units settle_units(Stage& stage) {
      if constexpr (!Storage::kBlockScaled) {
        return {1, 1};
      } else {
        const int previous = unit_;
        unit_ = max(unit_, unit_exponent(largest_of(stage.exponents)));
        const float inverse = power_of_two(-unit_);
#pragma unroll
        for (int first = 0; first < Storage::kScales; first += 4) {
          const int scale = min(first + lane_id() % 4, Storage::kScales - 1);
          uint16_t* const factors = reinterpret_cast<uint16_t*>(stage.factors[scale]);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const int token = long_index(half);
            factors[factor_at(token)] =
                Float16::pack(Storage::scale(stage.tokens.rows[token], scale) * inverse, 0);
          }
        }
        if (threadIdx.x % kGroupThreads == 0) stage.inverse_unit = inverse;
        return {power_of_two(unit_), power_of_two(previous - unit_)};
      }
    }

   private:
    using Layout::Scores::s_;
    static constexpr int kLag = 2;  // chunks whose products are in flight while one is widened

    // A lane gets 4 neighbouring codes of every 16, which widen_queries has matched in Q.
    template <class Code, class Issued>
    FMLA_DEVICE void compute_as(Buffers& buffers, Stage& stage, Issued issued) {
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
              partial[group][i] * (Storage::kBlockScaled ? scales[i / 2 % 2][group] : 1);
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
        } else {
          widen_rope(stage, keys, a, scales);
        }

        const AlongChannels queries =
            (kChunk < kHalfChunks ? lower : upper + -kRopeOffset) + kChunk * kAtomBytes;
        constexpr int kGroup = group_of(kChunk);
        pin(a);
        begin_products();
        constexpr bool kContinues = kChunk && group_of(kChunk - 1) == kGroup;
        constexpr bool kTwoSums = !Storage::kBlockScaled;
        auto& second = kTwoSums ? odd : partial[kGroup];
        multiply<Float16, kContinues>(partial[kGroup], a[0], queries);
        multiply<Float16, kContinues || !kTwoSums>(second, a[1], queries + kStepBytes);
        multiply<Float16>(partial[kGroup], a[2], queries + 2 * kStepBytes);
        multiply<Float16>(second, a[3], queries + 3 * kStepBytes);
        commit_products();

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

    // Each token's bfloat16 channels get a unit of their own, which becomes their scale.
    template <int kGroups>
    FMLA_DEVICE void widen_rope(Stage& stage, uint32_t keys, uint4 (&a)[kChunkSteps],
                                float (&scales)[2][kGroups]) {
      uint32_t largest[2] = {};
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        a[step] = load_matrices(keys + Storage::kRopeAt + step * kStepBytes);
        largest[0] = Bfloat16::larger(largest[0], Bfloat16::larger(a[step].x, a[step].z));
        largest[1] = Bfloat16::larger(largest[1], Bfloat16::larger(a[step].y, a[step].w));
      }
      float inverse[2];
      int exponent = -127;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        for (int mask = 1; mask < 4; mask *= 2) {
          largest[half] = Bfloat16::larger(largest[half], from_lane_xor(largest[half], mask));
        }
        const int above = exponent_above_pair(largest[half]);
        scales[half][kGroups - 1] = power_of_two(unit_exponent(above));
        inverse[half] = power_of_two(-unit_exponent(above));
        exponent = max(exponent, exponent_of_codes<Storage>(scales[half]));
        if (kChunks == kValueChunks) exponent = max(exponent, above);  // they are values too
      }
      reinterpret_cast<int*>(&stage.exponents)[threadIdx.x / kWarpSize % kGroupWarps] =
          max_over_warp(exponent);
#pragma unroll
      for (uint4& v : a) {
        v = {to_float16(v.x, inverse[0]), to_float16(v.y, inverse[1]), to_float16(v.z, inverse[0]),
             to_float16(v.w, inverse[1])};
      }
    }

    int unit_;  // the exponent of the unit that the value warps count
  };

  using Output = WideningOutput<Storage, kRows, Stage>;
};

}  // namespace fmla
