// Adds up the pieces of a row in their order. Every rounding is spelled out, so that a main loop
// and a later kernel get the same bits.
#pragma once

#include "common/softmax.cuh"

namespace fmla {

struct FoldStep {
  float decay, weight;

  // `value` is the piece's sum of weighted values.
  FMLA_DEVICE float operator()(float total, float value) const {
    return fmaf(value, weight, rounded_product(total, decay));
  }
};

struct Fold {
  RunningSoftmax softmax;

  FMLA_DEVICE FoldStep add(const RunningSoftmax& piece) {
    const float sum = softmax.sum;
    const float decay = softmax.raise(piece.max);
    const FoldStep step{decay, piece.max == softmax.max ? 1 : softmax.weight_of(piece.max)};
    softmax.sum = step(sum, piece.sum);
    return step;
  }

  FMLA_DEVICE float normaliser(float sink) const {
    const float total = softmax.sum + fast_exp2(fmaf(sink, kLog2E, -softmax.max));
    return softmax.sum == 0 ? 0 : fast_reciprocal(total);
  }
};

// What the value warps need of a row at the end of a piece.
struct alignas(16) FoldFactors {
  FoldStep step;
  float normaliser;  // if it is the last
};

// Of a whole request or of a piece.
struct alignas(16) RowStatistics {
  RunningSoftmax softmax;
  float max_logit;
};

}  // namespace fmla
