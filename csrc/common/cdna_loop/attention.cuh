// A wave's running attention for 16 query rows: their softmax, and one slice of their channels.
#pragma once

#include "common/cdna_loop/flight.cuh"
#include "common/softmax.cuh"

namespace fmla {

// A block's waves are [16 rows, slice of the channels]. The waves of the same rows add up their
// partial scores, and each then takes the same softmax: that is cheaper than passing it on.
template <int kRows_, int kSlices_>
struct Waves {
  static constexpr int kRows = kRows_, kSlices = kSlices_;
  static constexpr int kCount = kRows / kLines * kSlices, kThreads = kCount * kWarpSize;

  static FMLA_DEVICE int slice() { return warp_id() % kSlices; }
  static FMLA_DEVICE int first_row() { return warp_id() / kSlices * kLines; }
  static FMLA_DEVICE int row() { return first_row() + line_id(); }

  // A barrier lies between one call of a method and the next.
  class Exchange {
   public:
    FMLA_DEVICE void add_slices(float (&scores)[kLaneTokens]) {
      if constexpr (kSlices > 1) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float* const x = scores + 4 * half;
          store_shared(partial_[warp_id()][half][lane_id()], Sums{x[0], x[1], x[2], x[3]});
        }
        __syncthreads();
        const auto* const slices = partial_ + warp_id() / kSlices * kSlices;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Sums total = load_shared(slices[0][half][lane_id()]);
#pragma unroll
          for (int s = 1; s < kSlices; ++s) total += load_shared(slices[s][half][lane_id()]);
#pragma unroll
          for (int i = 0; i < 4; ++i) scores[4 * half + i] = total[i];
        }
      }
    }

    FMLA_DEVICE float largest_of_row(float x) {
      x = over_quarters(x, fmaxf);
      if constexpr (kSlices > 1) {
        if (quarter_id() == 0) largest_[warp_id()][line_id()] = x;
        __syncthreads();
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
          x = fmaxf(x, largest_[warp_id() / kSlices * kSlices + s][line_id()]);
        }
      }
      return x;
    }

   private:
    Sums partial_[kSlices > 1 ? kCount : 1][2][kSlices > 1 ? kWarpSize : 1];
    float largest_[kCount][kLines];
  };
};

template <class Element, class Waves, int kWidth>
class Attention {
 public:
  static constexpr int kChannels = kWidth / Waves::kSlices;
  Output<Element, kChannels> output;

  static FMLA_DEVICE int first_channel() { return Waves::slice() * kChannels; }

  // Hides this lane's tokens that are not present, or for which `visible(token)` is false.
  template <class Visible>
  FMLA_DEVICE void mask(float (&scores)[kLaneTokens], uint2 marks, Visible visible) {
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) {
      const bool present = !((t < 4 ? marks.x : marks.y) & 0xff << t % 4 * 8);
      scores[t] = present && visible(t) ? scores[t] : -kInfinity;
    }
    if ((marks.x | marks.y) & kImpossible * 0x01010101) softmax_.sum = kNan;
  }

  // Turns scores in base 2 into weights. What has been summed so far is multiplied by `change`.
  FMLA_DEVICE void weigh(float (&scores)[kLaneTokens], float change) {
    float highest = scores[0];
#pragma unroll
    for (const float score : scores) highest = fmaxf(highest, score);
    const float decay = softmax_.raise(over_quarters(highest, fmaxf)) * change;
    if (any_lane(decay != 1)) output.scale(decay);  // most steps raise no row's maximum
#pragma unroll
    for (float& score : scores) score = softmax_.admit(score) * kLift;
  }

  // Every wave of the block calls it. `unit` is what the values have been counted in.
  FMLA_DEVICE void finish(const Results& results, const Row& row, int slot, float unit,
                          typename Waves::Exchange& exchange) {
    softmax_.sum = over_quarters(softmax_.sum, [](float a, float b) { return a + b; });
    if (slot != Partials::kWhole) {
      store_piece(results, slot * Waves::kRows + Waves::row(), normaliser(unit), exchange);
    } else if (row.live) {
      const float sink = element_or(results.options.sink, row.head, -kInfinity);
      store_whole(results, row, normaliser(unit, sink));
    }
  }

 private:
  // Float16 weights reach 2^15, not 1, so that a long tail of small ones does not underflow.
  static constexpr float kLift = std::is_same_v<Element, Float16> ? 1 << 15 : 1;

  static FMLA_DEVICE bool leads_row() { return Waves::slice() == 0 && quarter_id() == 0; }

  FMLA_DEVICE float normaliser(float unit, float sink = -kInfinity) const {
    return softmax_.normaliser(sink) * (1 / kLift) * unit;
  }

  template <class Result>
  FMLA_DEVICE void store_as(uint16_t* row, float factor) const {
    output.for_each_piece(factor, [&](int channel, const float* x) {
      *reinterpret_cast<uint4*>(row + first_channel() + channel) = pack_8<Result>(x);
    });
  }

  FMLA_DEVICE void store_whole(const Results& results, const Row& row, float factor) const {
    if (leads_row()) {
      softmax_.store_statistics(results.q, row);
      float* const max_logits = results.options.max_logits;
      if (max_logits) max_logits[row.offset(results.q.lse)] = softmax_.max * kLn2;
    }
    if (results.q.out_dtype == Dtype::kBfloat16) {
      store_as<Bfloat16>(row.in(results.q.out), factor);
    } else {
      store_as<Float16>(row.in(results.q.out), factor);
    }
  }

  // Padding rows are stored too: there is room, and the combine never reads them.
  FMLA_DEVICE void store_piece(const Results& results, int index, float factor,
                               typename Waves::Exchange& exchange) const {
    const Partials& partials = results.partials;
    if (leads_row()) partials.lse[index] = softmax_.log2_sum();
    if (results.q.out_dtype == Dtype::kFloat16) {
      float* const row = reinterpret_cast<float*>(partials.out) + index * kWidth + first_channel();
      output.for_each_piece(factor, [&](int channel, const float* x) {
        float4* const target = reinterpret_cast<float4*>(row + channel);
        target[0] = {x[0], x[1], x[2], x[3]}, target[1] = {x[4], x[5], x[6], x[7]};
      });
      return;
    }
    float largest = 0;
    output.for_each_piece(1, [&](int, const float* x) {
#pragma unroll
      for (int c = 0; c < kPieceChannels; ++c) largest = fmaxf(largest, fabsf(x[c]));
    });
    // A power of two short of float16's limit, so that rounding cannot reach it.
    const int unit = unit_exponent(exponent_above(exchange.largest_of_row(largest) * factor) + 1);
    if (leads_row()) {
#pragma unroll
      for (int i = 0; i < Partials::kRowUnits; ++i) {
        partials.units[index * Partials::kRowUnits + i] = power_of_two(unit);
      }
    }
    store_as<Float16>(reinterpret_cast<uint16_t*>(partials.out) + index * kWidth,
                      factor * power_of_two(-unit));
  }

  RunningSoftmax softmax_;  // its sum is over this lane's tokens
};

// With scores and the cap in base 2.
FMLA_DEVICE void apply_cap(float (&scores)[kLaneTokens], float cap) {
  const float inverse = fast_reciprocal(cap);
#pragma unroll
  for (float& score : scores) score = rounded_product(fine_tanh(score * inverse), cap);
}

}  // namespace fmla
