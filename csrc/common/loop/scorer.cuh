// The score warpgroup turns each tile into softmax weights, and writes the rows' log-sum-exps.
#pragma once

#include "common/loop/block.cuh"
#include "common/loop/widen_queries.cuh"
#include "common/softmax.cuh"

namespace fmla {

template <class Loop>
class Scorer {
 public:
  FMLA_DEVICE Scorer(const Results& results, int cluster, BlockMemory<Loop>& memory, int tune)
      : results_(results), cluster_(cluster), memory_(memory), ring_(memory.ring), tune_(tune) {}

  FMLA_DEVICE void run() {
    for (int segment = 0; segment < uniform(memory_.share.segments()); ++segment) {
      take_queries(segment);
      RunningSoftmax softmax[kThreadRows];
      for (bool last = false, turn_owed = false; !last; turn_owed = true) {
        score_tile(segment, turn_owed);
        const TileNote& note = ring_.note(lower_.count);
        last = uniform(note.last);
        if (Loop::kQueryBuffers == 1 && last) ring_.queries_used.arrive_for_warp();
        scale_and_mask(note, softmax);
        weigh(note, softmax);
        if (last) finish(note, softmax);
        fence_for_async_units();
        ring_.weighted[upper_.stage()].arrive_for_warp();
        upper_.advance(), lower_.advance();
      }
      give_turn(true);
    }
  }

 private:
  using Scores = typename Loop::Scores;
  static constexpr int kThreadRows = Loop::kThreadRows, kThreadTokens = Scores::kThreadTokens;

  static constexpr bool kEncoded = Loop::Storage::kEncoded;
  // Float16 weights reach 2^7, not 1, so that a long tail of small ones does not underflow.
  static constexpr float kHeadroom = std::is_same_v<typename Loop::Element, Float16> ? 7 : 0;
  static constexpr int kStepsAfterTurn = 4;  // covers the value warps' wake-up

  FMLA_DEVICE void take_queries(int segment) {
    if constexpr (kEncoded) {
      const int request = memory_.share.begin.request + segment;
      const float k_scale = element_or(results_.options.k_scale, request, 1.f);
      const float q_scale = element_or(results_.options.q_scale, request, 1.f);
      ring_.queries_filled.wait(segment % 2);
      sync_score_group();  // every warp is done with the scales of the last request
      if (threadIdx.x % kGroupThreads == 0) memory_.staging.value_scale = k_scale;
      widen_queries<Loop::kChunks>(results_.q.dtype, results_.q.scale * kLog2E * q_scale * k_scale,
                                   memory_.buffers.lower_queries[0],
                                   memory_.upper_queries(upper_.stage(), 0), memory_.staging.row_scale);
      fence_for_async_units();
      sync_score_group();
    }
    if constexpr (Loop::kQueriesInRing) {
      ring_.filled[kUpper][upper_.stage()].wait(upper_.phase());
      scores_.take_upper_queries(memory_.upper[upper_.stage()].address());
      // The value warps skip this stage, so every barrier of it is passed here.
      ring_.weighted[upper_.stage()].arrive_for_warp();
      ring_.release(kUpper, upper_.stage(), cluster_, 2);
      upper_.advance();
      give_turn(true);
    }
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
#ifdef LOWER_FIRST
    constexpr Half kFirst = kLower;
#else
    // With only two upper stages, the half that is released last has to be needed last.
    constexpr Half kFirst = kEncoded ? kLower : kUpper;
#endif
    score_half<kFirst, true>(segment, turn_owed);
    commit_products();
    score_half<kFirst == kLower ? kUpper : kLower, false>(segment, turn_owed);
    finish_products(scores_.sums());
  }

  template <Half kHalf, bool kFirst>
  FMLA_DEVICE void score_half(int segment, bool& turn_owed) {
    constexpr int kSteps = chunks_of(kHalf, Loop::kChunks) * kChunkSteps;
    const int stage = kHalf == kUpper ? upper_.stage() : lower_.stage();
    wait_for_keys(ring_.filled[kHalf][stage], kHalf == kUpper ? upper_.phase() : lower_.phase(),
                  turn_owed);
    const AlongChannels keys = kHalf == kUpper ? memory_.upper[stage].along_channels()
                                               : memory_.lower[stage].along_channels();
    if constexpr (kFirst) {
      begin_products(scores_.sums());
    } else {
      resume_products();
    }
    scores_.template add<kHalf, !kFirst>(memory_.buffers, segment, keys, 0);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      if (!kFirst && step == kSteps - kStepsAfterTurn) give_turn(turn_owed);
      scores_.template add<kHalf, true>(memory_.buffers, segment, keys, step);
    }
  }

  FMLA_DEVICE void scale_and_mask(const TileNote& note, RunningSoftmax (&softmax)[kThreadRows]) {
    // Fused into the subtraction of the maximum, this product would leave its rounding error in
    // the exponent, which overflows for extreme scores.
    for_each_score([&](int r, int, float& score) {
      if constexpr (kEncoded) {
        score = rounded_product(score, memory_.staging.row_scale[Loop::row(r)] * note.unit);
      } else {
        score = rounded_product(score, results_.q.scale * kLog2E);
      }
    });
    if (results_.options.cap > 0) {
      const float cap = results_.options.cap * kLog2E, inverse = fast_reciprocal(cap);
      for_each_score([&](int, int, float& score) { score = soft_cap(score, cap, inverse); });
    }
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

  FMLA_DEVICE void weigh(const TileNote& note, RunningSoftmax (&softmax)[kThreadRows]) {
    float highest[kThreadRows] = {};
    for_each_score(
        [&](int r, int t, float& score) { highest[r] = t ? fmaxf(highest[r], score) : score; });
    Scores::max_over_tokens(highest, memory_.buffers, upper_.stage());
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      float decay = softmax[r].raise(highest[r] - kHeadroom);
      if constexpr (kEncoded) decay *= note.unit_change;
      if (Scores::leads_rows()) ring_.decay[upper_.stage()][Loop::row(r)] = decay;
    }
    for_each_score([&](int r, int, float& score) { score = softmax[r].admit(score); });
    scores_.store_weights(memory_.upper[upper_.stage()].address() + kWeightsOffset);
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
      const Row row = results_.grid.row(memory_.place, note.destination.request, Loop::row(r));
      float sink = -kInfinity;
      if (note.destination.slot != Partials::kWhole) {
        results_.partials.lse[note.destination.slot * Loop::kRows + Loop::row(r)] = whole.log2_sum();
      } else if (row.live) {
        sink = element_or(results_.options.sink, row.head, sink);
        whole.store_statistics(results_.q, row);
        if (float* const max_logits = results_.options.max_logits) {
          max_logits[row.offset(results_.q.lse)] = (whole.max + kHeadroom) * kLn2;
        }
      }
      float normaliser = whole.normaliser(sink);
      if constexpr (kEncoded) normaliser *= note.unit * memory_.staging.value_scale;
      ring_.normaliser[upper_.stage()][Loop::row(r)] = normaliser;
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
