// O^T = V^T P^T over tokens that lie in the ring as they are stored. Each value warp widens its
// channels in registers, as the A operand.
#pragma once

#include "common/loop/narrow.cuh"

namespace fmla {

// `Stage::codes` gives the address of 16 channels of a half's chunk, for each of 32 tokens.
// A thread's two channels are neighbours, as a transposed 16-bit load of bytes leaves them.
template <class Storage, int kRows, class Stage>
class WideningOutput : public NarrowLayout<Storage, kRows>::template OutputOf<true> {
 public:
  FMLA_DEVICE void accumulate(const Stage& stage, Half half, Format format) {
    with_code<Storage>(format, [&]<class Code>(Code) { accumulate_as<Code>(stage, half); });
  }

 private:
  using NarrowLayout<Storage, kRows>::template OutputOf<true>::o_;
  // Two batches of products are in registers at a time, and 64 rows leave little room.
  static constexpr int kSteps = kRows < 64 ? 4 : 2, kBatchTokens = 16 * kSteps;
  static constexpr int kChunkBatches = kTileTokens / kBatchTokens;
  using Codes = uint4[kSteps / 2];  // each word is two channels of two tokens

  template <class Code>
  FMLA_DEVICE void accumulate_as(const Stage& stage, Half half) {
    const int warp = threadIdx.x / kWarpSize % kGroupWarps;
    const AlongChannels weights = stage.along_weights();
    constexpr int kBatches = kHalfChunks * kChunkBatches;
    Codes codes[kBatches];
    const auto read = [&](int batch) {
#pragma unroll
      for (int i = 0; i < kSteps / 2; ++i) {
        codes[batch][i] = load_matrices_transposed(stage.codes(
            half, warp, batch % kChunkBatches * kBatchTokens + 32 * i, batch / kChunkBatches));
      }
    };

    // The last chunk goes first: it may be of another kind, and is best chosen before any product.
    read(kBatches - 1);
    pin(o_);
#pragma unroll
    for (int batch = kBatches - 1; batch >= 0; --batch) {
      const int chunk = batch / kChunkBatches, first_step = batch % kChunkBatches * kSteps;
      uint4 a[kSteps];
      if (Storage::kCodeChunks < kValueChunks && chunk == kHalfChunks - 1 && half == kUpper) {
        widen_rope(stage, warp, a);
      } else {
        widen_codes<Code>(stage, half * kHalfChunks + chunk, codes[batch], a);
      }
      if (batch > 0) read(batch - 1);
      pin(a);
      begin_products();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        multiply<Float16>(o_[chunk], a[step], weights + (first_step + step) * kStepBytes);
      }
      commit_products();
      if (batch > 0) wait_products<1>();
    }
    wait_products<0>(o_);
  }

  template <class Code>
  static FMLA_DEVICE void widen_codes(const Stage& stage, int chunk, const Codes& codes,
                                      uint4 (&a)[kSteps]) {
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const uint4 c = codes[i];
      a[2 * i] = widen_8<Code>(transpose_bytes(c.x), transpose_bytes(c.y));
      a[2 * i + 1] = widen_8<Code>(transpose_bytes(c.z), transpose_bytes(c.w));
      if constexpr (Storage::kBlockScaled) {
        static_assert(kBatchTokens == kTileTokens);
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
        a[step] = {Float16::pack(t0.x, t1.x), Float16::pack(t0.y, t1.y), Float16::pack(t8.x, t9.x),
                   Float16::pack(t8.y, t9.y)};
      }
    }
  }
};

}  // namespace fmla
