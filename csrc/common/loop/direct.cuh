// The narrow loop over 8-bit and packed caches. Memory bounds it, closely followed by the scorer.
//
// Expanding a tile in shared memory, as the wide loop does, moves 316 KiB through it: 2,500 cycles,
// where the tile arrives in 1,900. Here the ring holds tokens as they are stored, and the scorer
// and the value warps each widen what they need in registers, as the A operand of their products.
// Block scales go on the float32 partial sums of Q K^T, so scores are exact.
#pragma once

#include "common/loop/narrow.cuh"

namespace fmla {

template <class Storage_, int kRows_>
struct Direct : NarrowLayout<Storage_, kRows_> {
  using Layout = NarrowLayout<Storage_, kRows_>;
  using Storage = Storage_;
  using Layout::kChunks, Layout::kRows, Layout::kThreadRows, Layout::index, Layout::long_index;
  static constexpr int kUpperStages = 4, kQueryBuffers = 1;
  static constexpr bool kDirect = true;
  static constexpr int kLoaderRegisters = 40, kScoreRegisters = 184, kValueRegisters = 144;
  using Buffers = typename Layout::template BuffersOf<kQueryBuffers>;

  struct Stage {
    Slab<kRows, 1> weights;
    StagedTile tokens;
    // Of block-scaled values: float16 scale / unit by scale and token, in the order of factor_at.
    uint4 factors[std::max(Storage::kScales, 1)][kTileTokens / 8];
    int4 exponents;  // of the largest value that each score warp has
    float inverse_unit;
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

    FMLA_DEVICE void compute(Buffers& buffers, Stage& stage, Format format) {
      with_code<Storage>(format, [&]<class Code>(Code) { compute_as<Code>(buffers, stage); });
    }

    // Follows the barrier of the row maxima. Within a request the unit never falls, so what has
    // been summed only ever shrinks.
    FMLA_DEVICE Units settle_units(Stage& stage, Format format) {
      if constexpr (!Storage::kBlockScaled) {
        return {format == Format::kE4m3 ? AcrossTokens<E4m3>::kUnit : 1, 1};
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
                Float16::pack(Storage::scale(stage.tokens.rows[token], scale) * inverse *
                                  AcrossTokens<E4m3>::kUnit,
                              0);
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
    template <class Code>
    FMLA_DEVICE void compute_as(Buffers& buffers, Stage& stage) {
      const int warp = threadIdx.x / kWarpSize % kGroupWarps;
      const uint32_t keys = stage.tokens.address(16 * warp + lane_id() % 16) + lane_id() / 16 * 16;
      const auto read = [&](int chunk, uint4(&codes)[2]) {
        for (int i = 0; i < 2; ++i) codes[i] = load_matrices(keys + chunk * 64 + i * 32);
      };
      uint4 codes[Storage::kCodeChunks][2];
      read(0, codes[0]);

      // Partial sums by scale; the last belongs to the bfloat16 channels.
      constexpr int kGroups = Storage::kScales + 1;
      constexpr auto group_of = [](int chunk) {
        if constexpr (!Storage::kBlockScaled) return 0;
        return chunk < Storage::kCodeChunks ? chunk / Storage::kScaleChunks : kGroups - 1;
      };
      float partial[kGroups][kRows / 2], scales[2][kGroups];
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
            (kChunk < kHalfChunks ? buffers.lower_queries[0].along_channels()
                                  : buffers.upper_queries[0].along_channels() + -kRopeOffset) +
            kChunk * kAtomBytes;
        constexpr int kGroup = group_of(kChunk);
        pin(a);
        begin_products();
        multiply<Float16, kChunk && group_of(kChunk - 1) == kGroup>(partial[kGroup], a[0], queries);
#pragma unroll
        for (int step = 1; step < kChunkSteps; ++step) {
          multiply<Float16>(partial[kGroup], a[step], queries + step * kStepBytes);
        }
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
#pragma unroll
      for (int group = group_of(kChunks - 1 - kLag); group < kGroups; ++group) {
        wait_products<0>(partial[group]);
        fold(group);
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

  // A thread's two channels are neighbours, as a transposed 16-bit load of bytes leaves them.
  class Output : public Layout::template OutputOf<true> {
   public:
    FMLA_DEVICE void accumulate(const Stage& stage, Half half, Format format) {
      with_code<Storage>(format, [&]<class Code>(Code) { accumulate_as<Code>(stage, half); });
    }

   private:
    using Layout::template OutputOf<true>::o_;
    static constexpr int kSteps = kTileTokens / 16;

    template <class Code>
    FMLA_DEVICE void accumulate_as(const Stage& stage, Half half) {
      const int warp = threadIdx.x / kWarpSize % kGroupWarps;
      const AlongChannels weights = stage.weights.along_channels();
      pin(o_);
      // The last chunk goes first: it may be of another kind, and is best chosen before any
      // product.
#pragma unroll
      for (int own = kHalfChunks - 1; own >= 0; --own) {
        const int chunk = half * kHalfChunks + own;
        uint4 a[kSteps];
        if (Storage::kCodeChunks < kValueChunks && own == kHalfChunks - 1 && half == kUpper) {
          widen_rope(stage, warp, a);
        } else {
          widen_codes<Code>(stage, chunk, warp, a);
        }
        pin(a);
        begin_products();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          multiply<Float16>(o_[own], a[step], weights + step * kStepBytes);
        }
        commit_products();
        if (own > 0) wait_products<1>();
      }
      wait_products<0>(o_);
    }

    template <class Code>
    static FMLA_DEVICE void widen_codes(const Stage& stage, int chunk, int warp,
                                        uint4 (&a)[kSteps]) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // Each word is two channels of two tokens; a pair in A is one channel of both.
        const uint4 c = load_matrices_transposed(stage.tokens.address(32 * i + lane_id()) +
                                                 chunk * 64 + warp * 16);
        a[2 * i] = widen_8<AcrossTokens<Code>>(c.x, c.y);
        a[2 * i + 1] = widen_8<AcrossTokens<Code>>(c.z, c.w);
        if constexpr (Storage::kBlockScaled) {
          const uint4 f = stage.factors[chunk / Storage::kScaleChunks][lane_id() % 4 * 2 + i];
          const auto times = [](uint4 v, uint32_t first, uint32_t second) {
            return uint4{Float16::product(v.x, first), Float16::product(v.y, first),
                         Float16::product(v.z, second), Float16::product(v.w, second)};
          };
          a[2 * i] = times(a[2 * i], f.x, f.y);
          a[2 * i + 1] = times(a[2 * i + 1], f.z, f.w);
        }
      }
    }

    static FMLA_DEVICE void widen_rope(const Stage& stage, int warp, uint4 (&a)[kSteps]) {
      if constexpr (Storage::kBlockScaled) {
        const auto channels = [&](int token) {
          const std::byte* const rope =
              stage.tokens.rows[token + lane_id() % 4 * 2] + Storage::kRopeAt;
          const float2 x =
              Bfloat16::unpack(reinterpret_cast<const uint32_t*>(rope)[8 * warp + lane_id() / 4]);
          return float2{x.x * stage.inverse_unit, x.y * stage.inverse_unit};
        };
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const float2 t0 = channels(16 * step), t1 = channels(16 * step + 1);
          const float2 t8 = channels(16 * step + 8), t9 = channels(16 * step + 9);
          a[step] = {Float16::pack(t0.x, t1.x), Float16::pack(t0.y, t1.y),
                     Float16::pack(t8.x, t9.x), Float16::pack(t8.y, t9.y)};
        }
      }
    }
  };
};

}  // namespace fmla
