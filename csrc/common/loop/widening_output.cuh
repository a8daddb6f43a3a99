// O^T = V^T P^T over tokens that lie in the ring as they are stored. Each value warp widens its
// channels in registers, as the A operand.
#pragma once

#include "common/loop/narrow.cuh"

namespace fmla {

// A value warp's float16 scale / unit, by its half's scales and pairs of tokens. A lane finds the
// eight pairs that it needs side by side.
template <class Storage>
using ValueFactors = uint4[kHalfChunks / Storage::kScaleChunks][kTileTokens / 8];

// `Stage::codes` gives the address of 16 channels of a half's chunk, for each of 32 tokens.
// A thread's two channels are neighbours, as a transposed 16-bit load of bytes leaves them.
// kAhead batches of products are widened before the weights are known.
template <class Storage, int kRows, class Stage, int kAhead>
class WideningOutput : public NarrowLayout<Storage, kRows>::template OutputOf<true> {
 public:
  // `ready(unit_change)` waits for the weights, and scales what has been summed.
  template <class Buffers, class Ready>
  FMLA_DEVICE void accumulate(Buffers& buffers, const Stage& stage, Half half, Format format,
                              Ready ready) {
    with_code<Storage>(format,
                       [&]<class Code>(Code) { accumulate_as<Code>(buffers, stage, half, ready); });
  }

  // The power of two that this warp's sums count.
  FMLA_DEVICE float unit() const { return Storage::kBlockScaled ? power_of_two(unit_) : 1; }

 protected:
  template <class Code, class Buffers, class Ready>
  FMLA_DEVICE void accumulate_as(Buffers& buffers, const Stage& stage, Half half, Ready ready) {
    if constexpr (kAhead == 0) ready(1);
    const int warp = threadIdx.x / kWarpSize % kGroupWarps;
    const AlongChannels weights = stage.along_weights();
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
    const bool has_rope = Storage::kCodeChunks < kValueChunks && half == kUpper;
    const int previous_unit = unit_;
    uint4 a[kBatches][kSteps];
    if constexpr (Storage::kBlockScaled) {
      static_assert(kBatchTokens == kTileTokens && kAhead > 0);
      const int exponent = has_rope ? read_rope(stage, warp, a[kBatches - 1]) : -127;
      settle_unit(stage, half, exponent, buffers.factors[half * kGroupWarps + warp]);
    }

    const auto widen = [&](int batch) {
      if (has_rope && batch == kBatches - 1) {
        widen_rope(a[batch]);
      } else {
        widen_codes<Code>(codes[batch], a[batch]);
        if constexpr (Storage::kBlockScaled) {
          apply(buffers.factors[half * kGroupWarps + warp][batch / Storage::kScaleChunks],
                a[batch]);
        }
      }
      if (batch > 0) read(batch - 1);
      pin(a[batch]);
    };
#pragma unroll
    for (int i = 1; i <= kAhead; ++i) widen(kBatches - i);
    if constexpr (kAhead > 0)
      ready(Storage::kBlockScaled ? power_of_two(previous_unit - unit_) : 1);

    pin(o_);
#pragma unroll
    for (int batch = kBatches - 1; batch >= 0; --batch) {
      const int chunk = batch / kChunkBatches, first_step = batch % kChunkBatches * kSteps;
      if (batch < kBatches - kAhead) widen(batch);
      begin_products();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        multiply<Float16>(o_[chunk], a[batch][step], weights + (first_step + step) * kStepBytes);
      }
      commit_products();
      if (batch > 0 && batch <= kBatches - kAhead) wait_products<1>();
    }
    wait_products<0>(o_);
  }

 private:
  using NarrowLayout<Storage, kRows>::template OutputOf<true>::o_;
  // Two batches of products are in registers at a time, and 64 rows leave little room.
  static constexpr int kSteps = kRows < 64 ? 4 : 2, kBatchTokens = 16 * kSteps;
  static constexpr int kChunkBatches = kTileTokens / kBatchTokens;
  static constexpr int kBatches = kHalfChunks * kChunkBatches;
  using Codes = uint4[kSteps / 2];  // each word is two channels of two tokens

  // Raises the unit until this warp's part of the tile fits float16, as do numbers below
  // 2^exponent. Within a request it never falls, so what has been summed only ever shrinks.
  FMLA_DEVICE void settle_unit(const Stage& stage, Half half, int exponent,
                               ValueFactors<Storage>& factors) {
    constexpr int kScales = std::extent_v<ValueFactors<Storage>>;
    const uint32_t lane = lane_id();
    float scales[2][kScales];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Storage::read_half_of_scales(stage.tokens.rows[2 * lane + i], half, scales[i]);
      exponent = max(exponent, exponent_of_codes(scales[i]));
    }
    unit_ = max(unit_, unit_exponent(max_over_warp(exponent)));
    const float inverse = power_of_two(-unit_);
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      reinterpret_cast<uint32_t*>(factors[i])[lane % 4 * 8 + lane / 4] =
          Float16::pack(scales[0][i] * inverse, scales[1][i] * inverse);
    }
    sync_warp();
  }

  template <class Code>
  static FMLA_DEVICE void widen_codes(const Codes& codes, uint4 (&a)[kSteps]) {
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const uint4 c = codes[i];
      a[2 * i] = widen_8<Code>(transpose_bytes(c.x), transpose_bytes(c.y));
      a[2 * i + 1] = widen_8<Code>(transpose_bytes(c.z), transpose_bytes(c.w));
    }
  }

  static FMLA_DEVICE void apply(const uint4 (&factors)[kTileTokens / 8], uint4 (&a)[kSteps]) {
    const auto times = [](uint4 v, uint32_t first, uint32_t second) {
      return uint4{Float16::product(v.x, first), Float16::product(v.y, first),
                   Float16::product(v.z, second), Float16::product(v.w, second)};
    };
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const uint4 f = factors[lane_id() % 4 * 2 + i];
      a[2 * i] = times(a[2 * i], f.x, f.y);
      a[2 * i + 1] = times(a[2 * i + 1], f.z, f.w);
    }
  }

  // Each word is both channels of a token. All are below 2 to the power returned.
  static FMLA_DEVICE int read_rope(const Stage& stage, int warp, uint4 (&words)[kSteps]) {
    const auto channels = [&](int token) {
      const std::byte* const rope = stage.tokens.rows[token + lane_id() % 4 * 2] + Storage::kRopeAt;
      return reinterpret_cast<const uint32_t*>(rope)[8 * warp + lane_id() / 4];
    };
    uint32_t largest = 0;
#pragma unroll
    for (int step = 0, first = 0; step < kSteps; ++step, first += 16) {
      words[step] = {channels(first), channels(first + 1), channels(first + 8),
                     channels(first + 9)};
      largest = largest_pair(largest, words[step]);
    }
    return exponent_above_pair(largest);
  }

  FMLA_DEVICE void widen_rope(uint4 (&a)[kSteps]) const {
    const float inverse = power_of_two(-unit_);
    const auto regroup = [&](uint32_t& first, uint32_t& second) {
      const float2 x = Bfloat16::unpack(first), y = Bfloat16::unpack(second);
      first = Float16::pack(x.x * inverse, y.x * inverse);
      second = Float16::pack(x.y * inverse, y.y * inverse);
    };
#pragma unroll
    for (uint4& v : a) regroup(v.x, v.y), regroup(v.z, v.w);
  }

  int unit_ = unit_exponent(-127);
};

}  // namespace fmla
