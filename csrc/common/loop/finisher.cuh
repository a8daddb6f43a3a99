// What the score warpgroup does at the end of a piece: it totals each row, hands the value warps
// their factors, and writes the log-sum-exps.
#pragma once

#include "common/fold.cuh"
#include "common/loop/block.cuh"

namespace fmla {

template <class Loop, class Source>
class Finisher {
  using Scores = typename Loop::Scores;
  static constexpr int kThreadRows = Loop::kThreadRows;

 public:
  // Float16 weights reach 2^7, not 1, so that a long tail of small ones does not underflow.
  static constexpr float kHeadroom = std::is_same_v<typename Loop::Element, Float16> ? 7 : 0;
  // Plain weights are rounded as coarsely as the output, and a dominant one is exact only under the
  // true maximum. Many rows average that error out; a few do not.
  static constexpr bool kTrueMaxima =
      !Loop::Storage::kEncoded && Loop::kRows <= (Source::kFolds ? 8 : 16);
  // For max_logits, a loop either keeps the true maxima too or does without slack.
  static constexpr bool kWithPeaks = !Loop::kDirect && !kTrueMaxima;

  FMLA_DEVICE Finisher(const LoopArguments<Source>& arguments, BlockMemory<Loop>& memory)
      : args_(arguments), results_(arguments.results), memory_(memory), ring_(memory.ring) {}

  FMLA_DEVICE void begin_segment() {
#pragma unroll
    for (float& peak : peaks_) peak = -kInfinity;
    fold_ = {};
  }

  FMLA_DEVICE void note_peak(int r, float score) { peaks_[r] = fmaxf(peaks_[r], score); }

  // Runs beside the last P V.
  FMLA_DEVICE void finish(int segment, int stage, const TileNote& note,
                          const RunningSoftmax (&softmax)[kThreadRows], float value_unit) {
    const RowStatistics totals = total_own_row(softmax, results_.options.max_logits);
    const Destination destination = note.destination;
    const Row row = own_row(destination);
    if (const int own = Scores::row_to_finish(); own < kThreadRows) {
      float normaliser = totals.softmax.normaliser(sink_of(row));
      if constexpr (Loop::Storage::kEncoded) normaliser *= value_unit * ring_.value_scale;
      ring_.normaliser[stage][Loop::row(own)] = normaliser;
    }
    ring_.normalised[segment % Loop::kUpperStages].arrive_for_warp();
    store_statistics(totals, destination.slot, row);
  }

  // Likewise at the end of each piece, for a Source that folds. One that is stored is alone in its
  // fold, which then changes none of its bits.
  FMLA_DEVICE void fold(const TileNote& note, const RunningSoftmax (&softmax)[kThreadRows],
                        bool last) {
    const auto [piece, max_logit] = total_own_row(softmax, last);
    const Destination destination = note.destination;
    const Row row = last ? own_row(destination) : Row{};
    const FoldStep step = fold_.add(piece);
    if (const int own = Scores::row_to_finish(); own < kThreadRows) {
      const float normaliser =
          destination.slot == Partials::kWhole ? fold_.normaliser(sink_of(row)) : 1;
      memory_.buffers.folds[pieces_.stage()][Loop::row(own)] = {step, normaliser};
    }
    ring_.normalised[pieces_.stage()].arrive_for_warp();
    pieces_.advance();
    if (!last) return;
    store_statistics({fold_.softmax, kWithPeaks ? max_logit : logit_of(fold_.softmax.max)},
                     destination.slot, row);
  }

 private:
  // Every lane gets the totals of its rows, so a different lane can finish each.
  FMLA_DEVICE RowStatistics total_own_row(const RunningSoftmax (&softmax)[kThreadRows],
                                          bool with_peaks) {
    float sums[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) sums[r] = softmax[r].sum;
    Scores::sum_over_tokens(sums, memory_.exchange);
    if (kWithPeaks && with_peaks) Scores::max_over_tokens(peaks_, memory_.exchange);

    const int own = Scores::row_to_finish();
    RunningSoftmax whole;
    float peak;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (r == own) whole = {softmax[r].max, sums[r]}, peak = kWithPeaks ? peaks_[r] : whole.max;
    }
    return {whole, logit_of(peak)};
  }

  static FMLA_DEVICE float logit_of(float maximum) { return (maximum + kHeadroom) * kLn2; }

  // Dead unless this lane finishes a row of a whole request.
  FMLA_DEVICE Row own_row(const Destination& destination) const {
    const int own = Scores::row_to_finish();
    if (own >= kThreadRows || destination.slot != Partials::kWhole) return {};
    return results_.grid.row(memory_.place, destination.request, Loop::row(own));
  }

  FMLA_DEVICE float sink_of(const Row& row) const {
    return row.live ? element_or(results_.options.sink, row.head, -kInfinity) : -kInfinity;
  }

  FMLA_DEVICE void store_statistics(const RowStatistics& totals, int slot, const Row& row) const {
    if (const int own = Scores::row_to_finish(); own < kThreadRows && slot != Partials::kWhole) {
      const int index = slot * Loop::kRows + Loop::row(own);
      if constexpr (Source::kFolds) {
        args_.source.statistics[index] = totals;
      } else {
        results_.partials.lse[index] = totals.softmax.log2_sum();
      }
    } else if (row.live) {
      totals.softmax.store_statistics(results_.q, row);
      if (float* const max_logits = results_.options.max_logits) {
        max_logits[row.offset(results_.q.lse)] = totals.max_logit;
      }
    }
    sync_warp();
  }

  const LoopArguments<Source>& args_;
  const Results& results_;
  BlockMemory<Loop>& memory_;
  RingState<Loop::kUpperStages, Loop::kRows>& ring_;
  float peaks_[kThreadRows];  // of this thread's scores, for max_logits
  Fold fold_;
  Cursor<Loop::kUpperStages> pieces_;  // that have been folded
};

}  // namespace fmla
