// A value warpgroup adds up its half of the channels of P V, and writes them out.
#pragma once

#include "common/loop/block.cuh"

namespace fmla {

template <class Loop>
class Accumulator {
 public:
  FMLA_DEVICE Accumulator(const Results& results, int cluster, BlockMemory<Loop>& memory, Half half)
      : results_(results), cluster_(cluster), memory_(memory), ring_(memory.ring), half_(half) {}

  FMLA_DEVICE void run() {
    for (int segment = uniform(memory_.share.segments()); segment > 0; --segment) {
      if constexpr (Loop::kQueriesInRing) upper_.advance();
      Output output;
      while (true) {
        add_tile(output);
        if (uniform(ring_.note(lower_.count).last)) break;
        release();
      }
      finish(output);
    }
  }

 private:
  using Output = typename Loop::Output;
  static constexpr int kThreadRows = Loop::kThreadRows;

  FMLA_DEVICE void add_tile(Output& output) {
    ring_.weighted[upper_.stage()].wait(upper_.phase());
    scale(output, ring_.decay[upper_.stage()]);
    if (Loop::kTakesTurns && half_ == kUpper) ring_.turn[upper_.stage()].wait(upper_.phase());
    const auto& upper = memory_.upper[upper_.stage()];
    output.accumulate(upper.along_channels() + kWeightsOffset,
                      half_ == kUpper ? upper.along_tokens()
                                      : memory_.lower[lower_.stage()].along_tokens());
  }

  // Most tiles raise no row's maximum, and then there is nothing to do.
  FMLA_DEVICE void scale(Output& output, const float (&by_row)[Loop::kRows]) {
    float factors[kThreadRows];
    bool needed = false;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      factors[r] = by_row[Loop::row(r)];
      needed |= factors[r] != 1;
    }
    if (!any_lane(needed)) return;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) output.scale(r, factors[r]);
  }

  FMLA_DEVICE void release() {
    if (half_ == kLower) ring_.release(kLower, lower_.stage(), cluster_);
    ring_.release(kUpper, upper_.stage(), cluster_);
    upper_.advance(), lower_.advance();
  }

  FMLA_DEVICE void finish(Output& output) {
    scale(output, ring_.normaliser[upper_.stage()]);
    const Destination destination = ring_.note(lower_.count).destination;
    const int slot = uniform(destination.slot);
    release();

    const int channel = half_ * (kValueWidth / 2);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const Row row = results_.grid.row(memory_.place, destination.request, Loop::row(r));
      const int partial_row = slot * Loop::kRows + Loop::row(r);
      const Partials& partials = results_.partials;
      if (writes_bfloat16() && slot == Partials::kWhole) {
        output.template store<Bfloat16>(r, row.in(results_.q.out) + channel, row.live);
      } else if (writes_bfloat16()) {
        // A power of two short of float16's limit, so that rounding cannot reach it.
        const int unit = unit_exponent(exponent_above(output.largest_in_warp(r)) + 1);
        output.scale(r, power_of_two(-unit));
        partials.units[partial_row * Partials::kRowUnits + half_ * kGroupWarps + Output::unit_index()] = power_of_two(unit);
        uint16_t* const pieces = reinterpret_cast<uint16_t*>(partials.out);
        output.template store<Float16>(r, pieces + partial_row * kValueWidth + channel, row.live);
      } else if (slot == Partials::kWhole) {
        output.template store<Float16>(r, row.in(results_.q.out) + channel, row.live);
      } else {
        float* const pieces = reinterpret_cast<float*>(partials.out);
        output.template store<float>(r, pieces + partial_row * kValueWidth + channel, row.live);
      }
    }
  }

  FMLA_DEVICE bool writes_bfloat16() const {
    if constexpr (Loop::Storage::kEncoded) return results_.q.out_dtype == Dtype::kBfloat16;
    return std::is_same_v<typename Loop::Element, Bfloat16>;
  }

  const Results& results_;
  const int cluster_;
  BlockMemory<Loop>& memory_;
  RingState<Loop::kUpperStages, Loop::kRows>& ring_;
  const Half half_;
  Cursor<Loop::kUpperStages> upper_;
  Cursor<kLowerStages> lower_;
};

}  // namespace fmla
