// The running softmax of one query row, in base 2.
#pragma once

#include <limits>

#include "common/rows.cuh"

namespace fmla {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// The hardware's tanh has only 11 bits, too few for a logit. Near 0 the exponential cancels.
FMLA_DEVICE float fine_tanh(float x) {
  const float y = x * x, series = x + x * y * (-1.f / 3 + y * (2.f / 15 - y * (17.f / 315)));
  const float ratio = 1 - 2 * fast_reciprocal(fast_exp2(2 * kLog2E * x) + 1);
  return y < 1.f / 16 ? series : ratio;
}

struct RunningSoftmax {
  float max = -kInfinity;
  float sum = 0;  // of exp2(score - max); NaN marks a request with impossible input

  // Raises the maximum, and returns the factor for whatever was weighted before.
  FMLA_DEVICE float raise(float score) {
    const float previous = max;
    max = fmaxf(max, score);
    const float decay = max == previous ? 1 : fast_exp2(previous - max);
    sum *= decay;
    return decay;
  }

  // The weight of a score that `raise` has covered. A masked score, -inf, weighs nothing.
  FMLA_DEVICE float weight_of(float score) const {
    return fast_exp2(score - (max == -kInfinity ? 0 : max));
  }

  FMLA_DEVICE float admit(float score) {
    const float weight = weight_of(score);
    sum += weight;
    return weight;
  }

  FMLA_DEVICE float log2_sum() const { return max + fast_log2(sum); }

  // What turns the weighted sum of values into the output. A sink is one more score, with no value.
  FMLA_DEVICE float normaliser(float sink = -kInfinity) const {
    return sum == 0 ? 0 : fast_reciprocal(sum + fast_exp2(sink * kLog2E - max));
  }

  FMLA_DEVICE void store_statistics(const Queries& q, const Row& row) const {
    *row.in(q.lse) = sum == 0 ? kInfinity : log2_sum() * kLn2;
  }
};

}  // namespace fmla
