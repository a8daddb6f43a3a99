// A wave's running attention for 16 query rows: their softmax, and some channels of their output.
#pragma once

#include "common/cdna_loop/steps.cuh"
#include "common/softmax.cuh"

namespace fmla {

template <class Element, int kChannels>
struct Attention {
  // Float16 weights reach 2^15, not 1, so that a long tail of small ones does not underflow.
  static constexpr float kLift = std::is_same_v<Element, Float16> ? 1 << 15 : 1;

  RunningSoftmax softmax;  // until `settle`, its sum is over this lane's tokens
  Output<Element, kChannels> output;

  // Hides this lane's tokens that are not present, or for which `visible(token)` is false.
  template <class Visible>
  FMLA_DEVICE void mask(float (&scores)[kLaneTokens], uint2 marks, Visible visible) {
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) {
      const bool present = !((t < 4 ? marks.x : marks.y) & 0xff << t % 4 * 8);
      scores[t] = present && visible(t) ? scores[t] : -kInfinity;
    }
    if ((marks.x | marks.y) & kImpossible * 0x01010101) softmax.sum = kNan;
  }

  // Turns scores in base 2 into weights. What has been summed so far is multiplied by `change`.
  FMLA_DEVICE void weigh(float (&scores)[kLaneTokens], float change) {
    float highest = scores[0];
#pragma unroll
    for (const float score : scores) highest = fmaxf(highest, score);
    const float decay = softmax.raise(over_quarters(highest, fmaxf)) * change;
    if (any_lane(decay != 1)) output.scale(decay);  // most steps raise no row's maximum
#pragma unroll
    for (float& score : scores) score = softmax.admit(score) * kLift;
  }

  // Returns what a count of 1 in `output` is worth, before it is normalised.
  FMLA_DEVICE float settle() {
    softmax.sum = over_quarters(softmax.sum, [](float a, float b) { return a + b; });
    return 1 / kLift;
  }
};

// With scores and the cap in base 2.
FMLA_DEVICE void apply_cap(float (&scores)[kLaneTokens], float cap) {
  const float inverse = fast_reciprocal(cap);
#pragma unroll
  for (float& score : scores) score = rounded_product(fine_tanh(score * inverse), cap);
}

}  // namespace fmla
