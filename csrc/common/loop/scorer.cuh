// The score warpgroup turns each tile into softmax weights, and writes the rows' log-sum-exps.
#pragma once

#include "common/loop/block.cuh"
#include "common/softmax.cuh"

namespace fmla {

template <class Loop>
class Scorer {
 public:
  FMLA_DEVICE Scorer(const Results& results, int cluster, BlockMemory<Loop>& memory, int tune)
      : results_(results), cluster_(cluster), memory_(memory), ring_(memory.ring), tune_(tune) {}

  FMLA_DEVICE void run() {
    for (int segment = 0; segment < uniform(memory_.share.segments()); ++segment) {
      if constexpr (Loop::kQueriesInRing) take_queries();
      RunningSoftmax softmax[kThreadRows];
      for (bool last = false, turn_owed = false; !last; turn_owed = true) {
        score_tile(segment, turn_owed);
        const TileNote& note = ring_.notes[upper_.stage];
        last = uniform(note.last);
        if (Loop::kQueriesInRing && last) ring_.queries_used.arrive_for_warp();
        scale_and_mask(note, softmax);
        weigh(softmax);
        if (last) finish(note, softmax);
        fence_for_async_units();
        ring_.weighted[upper_.stage].arrive_for_warp();
        upper_.advance(), lower_.advance();
      }
      give_turn(true);
    }
  }

 private:
  using Scores = typename Loop::Scores;
  static constexpr int kThreadRows = Loop::kThreadRows, kThreadTokens = Scores::kThreadTokens;

  FMLA_DEVICE void take_queries() {
    ring_.filled[kUpper][upper_.stage].wait(upper_.phase);
    scores_.take_upper_queries(memory_.upper[upper_.stage].address());
    // The value warps skip this stage, so every barrier of it is passed here.
    ring_.weighted[upper_.stage].arrive_for_warp();
    ring_.release(kUpper, upper_.stage, cluster_, 2);
    upper_.advance();
    give_turn(true);
  }

  // Lets the upper value warps start on the previous tile.
  FMLA_DEVICE void give_turn(bool owed) {
    if constexpr (Loop::kTakesTurns) {
      ring_.turn[upper_.previous_stage()].arrive_if(owed && lane_id() == 0);
    }
  }

  // While memory is the limit, holding the values back would only keep their stage longer.
  FMLA_DEVICE void wait_for_keys(const Barrier& filled, int phase, bool& turn_owed) {
    if constexpr (Loop::kTakesTurns) {
      const bool late = !filled.has_completed(phase) || (tune_ & 16);
      give_turn(turn_owed && late);
      turn_owed = turn_owed && !late;
    }
    filled.wait(phase);
    if (!(tune_ & 512)) fence_for_async_units();
  }

  FMLA_DEVICE void score_tile(int segment, bool turn_owed) {
    wait_for_keys(ring_.filled[kUpper][upper_.stage], upper_.phase, turn_owed);
    scores_.begin_upper(memory_.buffers, segment, memory_.upper[upper_.stage].along_channels());
    wait_for_keys(ring_.filled[kLower][lower_.stage], lower_.phase, turn_owed);
    scores_.finish_lower(memory_.buffers, segment, memory_.lower[lower_.stage].along_channels(),
                         [&] { give_turn(turn_owed); });
  }

  FMLA_DEVICE void scale_and_mask(const TileNote& note, RunningSoftmax (&softmax)[kThreadRows]) {
    // Fused into the subtraction of the maximum, this product would leave its rounding error in
    // the exponent, which overflows for extreme scores.
    const float scale = results_.q.scale * kLog2E;
    for_each_score([&](int, int, float& score) { score = rounded_product(score, scale); });
    if (note.present == ~uint64_t{0} && note.visible >= kTileTokens) return;

#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int visible = min(note.visible, kTileTokens) +
                          results_.grid.query_of(memory_.place, Loop::row(r));
      const uint64_t hidden = visible < kTileTokens ? ~uint64_t{0} << max(visible, 0) : 0;
      const uint64_t shown = (note.present & ~hidden) >> Scores::first_token();
#pragma unroll
      for (int t = 0; t < kThreadTokens; ++t) {
        if (!(shown >> Scores::token_step(t) & 1)) scores_.at(r, t) = -kInfinity;
      }
      if (note.impossible) softmax[r].sum = kNan;
    }
  }

  FMLA_DEVICE void weigh(RunningSoftmax (&softmax)[kThreadRows]) {
    float highest[kThreadRows] = {};
    for_each_score(
        [&](int r, int t, float& score) { highest[r] = t ? fmaxf(highest[r], score) : score; });
    Scores::max_over_tokens(highest, memory_.buffers, upper_.stage);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float decay = softmax[r].raise(highest[r]);
      if (Scores::leads_rows()) ring_.decay[upper_.stage][Loop::row(r)] = decay;
    }
    for_each_score([&](int r, int, float& score) { score = softmax[r].admit(score); });
    scores_.store_weights(memory_.upper[upper_.stage].address() + kWeightsOffset);
  }

  FMLA_DEVICE void finish(const TileNote& note, RunningSoftmax (&softmax)[kThreadRows]) {
    float sums[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) sums[r] = softmax[r].sum;
    Scores::sum_over_tokens(sums, memory_.buffers);
    if (!Scores::leads_rows()) return;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const RunningSoftmax whole{softmax[r].max, sums[r]};
      ring_.normaliser[upper_.stage][Loop::row(r)] = whole.normaliser();
      if (note.slot != Partials::kWhole) {
        results_.partials.lse[note.slot * Loop::kRows + Loop::row(r)] = whole.log2_sum();
      } else if (const Row row = results_.grid.row(memory_.place, note.request, Loop::row(r));
                 row.live) {
        whole.store_statistics(results_.q, row);
      }
    }
  }

  template <class Visit>
  FMLA_DEVICE void for_each_score(Visit visit) {
#pragma unroll
    for (int t = 0; t < kThreadTokens; ++t) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) visit(r, t, scores_.at(r, t));
    }
  }

  const Results& results_;
  const int cluster_;
  BlockMemory<Loop>& memory_;
  RingState<Loop::kUpperStages, Loop::kRows>& ring_;
  const int tune_;
  Cursor<Loop::kUpperStages> upper_;
  Cursor<kLowerStages> lower_;
  Scores scores_;
};

}  // namespace fmla
