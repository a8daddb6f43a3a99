// The score warpgroup turns each tile into softmax weights.
// It is the critical path of every loop, so whatever can be done while products run is done then.
#pragma once

#include "common/loop/finisher.cuh"
#include "common/loop/queries.cuh"
#include "common/softmax.cuh"

namespace fmla {

template <class Loop, class Source>
class Scorer {
 public:
  FMLA_DEVICE Scorer(const LoopArguments<Source>& arguments, BlockMemory<Loop>& memory)
      : args_(arguments),
        results_(arguments.results),
        memory_(memory),
        ring_(memory.ring),
        finisher_(arguments, memory) {}

  FMLA_DEVICE void run() {
    memory_.wait_for_share();
    for (int segment = 0; segment < uniform(memory_.share.segments()); ++segment) {
      take_queries(segment);
      finisher_.begin_segment();
      while (!attend(segment)) {
      }
    }
  }

 private:
  using Scores = typename Loop::Scores;
  static constexpr int kThreadRows = Loop::kThreadRows, kThreadTokens = Scores::kThreadTokens;
  static constexpr bool kEncoded = Loop::Storage::kEncoded, kExpanded = kEncoded && !Loop::kDirect;
  static constexpr float kHeadroom = Finisher<Loop, Source>::kHeadroom;
  // A maximum is left alone until a score is this far above it, so most tiles exchange and scale
  // nothing.
  static constexpr float kSlack = Finisher<Loop, Source>::kTrueMaxima ? 0 : kEncoded ? 8 : 4;

  // With registers for scores and weights at once, maxima are only sought if weights grow large.
  static constexpr bool kWeighsFirst = Loop::kFp8Scores && Loop::kRows == 64;
  static constexpr float kSafeSum = 0.99f * (1 << int(kHeadroom + kSlack));

  // The tiles of a segment, or of its next piece if they are folded. Returns whether it has ended.
  FMLA_DEVICE bool attend(int segment) {
    RunningSoftmax softmax[kThreadRows];
    bool last = false, ends = false;
    int tiles = 0;
    for (bool turn_owed = false; !ends; turn_owed = true) {
      const TileNote& note = ring_.note(lower_.count);
      float factors[kThreadRows];
      bool plain;
      score_tile(segment, turn_owed, [&] {
        last = any_lane(note.last);
        plain = !any_lane(!read_factors(note, factors));
      });
      if (Loop::kQueriesInRing && last) ring_.queries_used.arrive_for_warp();
      if (results_.options.cap > 0) apply_cap(factors);
      if (!plain) scale_and_mask(note, factors, softmax);
      const float value_unit = weigh(note, factors, softmax, last);
      ring_.weighted[upper_.stage()].arrive_for_warp();
      ends = last || (Source::kFolds && ++tiles == folded_tiles(Loop::kRows));
      if (ends) {
        give_turn_now();
        if constexpr (Source::kFolds) {
          finisher_.fold(note, softmax, last);
        } else {
          finisher_.finish(segment, upper_.stage(), note, softmax, value_unit);
        }
      }
      upper_.advance(), lower_.advance();
    }
    return !Source::kFolds || last;
  }

  FMLA_DEVICE void take_queries(int segment) {
    if constexpr (kEncoded) {
      prepare_encoded(segment);
    } else if (segment == 0) {
      fetch_queries(args_.request_at(memory_.share.begin.request));
      fence_for_async_units(), sync_score_group();
    }
    if constexpr (Loop::kQueriesInRing) {
      ring_.filled[kUpper][upper_.stage()].wait(upper_.phase());
      scores_.take_upper_queries(memory_.upper[upper_.stage()].address());
      // The value warps skip this stage, so every barrier of it is passed here.
      ring_.weighted[upper_.stage()].arrive_for_warp();
      ring_.turn[kUpper][upper_.stage()].arrive_if(lane_id() == 0);
      ring_.drained[kUpper][upper_.stage()].arrive_for_warp(kValueWarps / kGroupWarps);
      upper_.advance();
      give_turn(true);
    }
  }

  FMLA_DEVICE void prepare_encoded(int segment) {
    const int request = args_.request_at(memory_.share.begin.request + segment);
    const float k_scale = element_or(results_.options.k_scale, request, 1.f);
    const float q_scale = element_or(results_.options.q_scale, request, 1.f);
    if (Loop::kDirect || segment == 0) fetch_queries(request);
    if constexpr (!Loop::kDirect) ring_.queries_filled.wait(segment % 2);
    sync_score_group();  // also: every warp is done with the scales of the last request
    const float scale = results_.q.scale * kLog2E * q_scale * k_scale;
    if (threadIdx.x % kGroupThreads == 0) ring_.value_scale = k_scale;
    if constexpr (Loop::kFp8Scores) {
      ring_.row_scale[threadIdx.x % Loop::kRows] = scale;
    } else {
      widen_queries<Loop>(results_.q.dtype, scale, memory_.buffers.lower_queries[0],
                          memory_.upper_queries(upper_.stage(), 0), ring_.row_scale);
    }
    fence_for_async_units();
    sync_score_group();
  }

  // A block's first, so that its loader goes straight to the tokens. Also all those of a stager,
  // which runs several requests ahead and must not wait for the one query buffer.
  FMLA_DEVICE void fetch_queries(int request) {
    const QueryRows<Loop> rows(results_, memory_.place, args_.source.request(request));
    if constexpr (Loop::kFp8Scores) {
      rows.load_codes(memory_.buffers.queries);
    } else {
      rows.template load<kLower>(memory_.buffers.lower_queries[0]);
      rows.template load<kUpper>(memory_.upper_queries(0, 0));
    }
    commit_copies();
    wait_copies<0>();
  }

  // Lets the value warps start on the previous tile.
  FMLA_DEVICE void give_turn(bool owed) {
    if constexpr (Loop::kTakesTurns) {
      ring_.turn[kLower][upper_.previous().stage()].arrive_if(owed && lane_id() == 0);
    }
  }

  // No more scores are due, so they need not wait.
  FMLA_DEVICE void give_turn_now() {
    if constexpr (Loop::kTakesTurns) ring_.turn[kLower][upper_.stage()].arrive_if(lane_id() == 0);
  }

  // Calls `meanwhile` when there are products to wait for.
  template <class Meanwhile>
  FMLA_DEVICE void score_tile(int segment, bool turn_owed, Meanwhile meanwhile) {
    const auto issued = [&] { give_turn(turn_owed); };
    if constexpr (Loop::kDirect) {
      await<kUpper>(upper_, turn_owed);
      scores_.compute(memory_.buffers, memory_.stages[upper_.stage()], args_.format,
                      results_.q.dtype, issued, meanwhile);
    } else {
      // In the order in which the loader hands them over.
      constexpr Half kFirst = kEncoded ? kLower : kUpper;
      score_half<kFirst, true>(segment, turn_owed);
      score_half<kFirst == kLower ? kUpper : kLower, false>(segment, turn_owed);
      issued(), meanwhile();
      scores_.wait();
    }
  }

  template <Half kHalf, class Position>
  FMLA_DEVICE void await(Position tile, bool& turn_owed) {
    if (arrived_[kHalf]) return;
    const Barrier& filled = ring_.filled[kHalf][tile.stage()];
    if constexpr (Loop::kTakesTurns) {
      // While memory is the limit, holding the values back would only keep their stage longer.
      const bool late = !filled.has_completed(tile.phase());
      give_turn(turn_owed && late);
      turn_owed = turn_owed && !late;
    }
    filled.wait(tile.phase());
    fence_keys();
  }

  // Unless they are widened in registers, the tensor cores read them where they lie.
  static FMLA_DEVICE void fence_keys() {
    if constexpr (!Loop::kDirect || Loop::kFp8Scores) fence_for_async_units();
  }

  template <Half kHalf, bool kFirst>
  FMLA_DEVICE void score_half(int segment, bool& turn_owed) {
    kHalf == kUpper ? await<kHalf>(upper_, turn_owed) : await<kHalf>(lower_, turn_owed);
    const AlongChannels keys = kHalf == kUpper ? memory_.upper[upper_.stage()].along_channels()
                                               : memory_.lower[lower_.stage()].along_channels();
    if constexpr (kFirst) pin(scores_.sums());
    begin_products();
    constexpr int kSteps = chunks_of(kHalf, Loop::kChunks) * kChunkSteps;
    unrolled<kSteps>([&]<int kStep>() {
      scores_.template add<kHalf, kFirst, kStep>(memory_.buffers, segment, keys);
    });
    commit_products();
  }

  // Halves of the next tile that are in already need no wait. Their fence goes ahead of this tile's
  // weights, behind which it would take three times as long.
  FMLA_DEVICE void look_ahead(bool last) {
    const auto look = [&](Half half, auto tile) {
      tile.advance();
      arrived_[half] = any_lane(ring_.filled[half][tile.stage()].has_completed(tile.phase())) &&
                       !(Loop::kQueriesInRing && last);
    };
    look(kUpper, upper_);
    if constexpr (!Loop::kDirect) look(kLower, lower_);
    fence_keys();
  }

  // What takes each row's sums to scores in base 2. Returns whether that is all there is to do,
  // and keeps their order.
  FMLA_DEVICE bool read_factors(const TileNote& note, float (&factors)[kThreadRows]) const {
    bool plain = note.present == ~uint64_t{0} && note.visible >= kTileTokens;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      factors[r] = kEncoded ? ring_.row_scale[Loop::row(r)] : results_.q.scale * kLog2E;
      if constexpr (kExpanded) factors[r] *= note.unit;
      plain &= factors[r] > 0;
    }
    return plain;
  }

  FMLA_DEVICE void apply_cap(float (&factors)[kThreadRows]) {
    const float cap = results_.options.cap * kLog2E, inverse = fast_reciprocal(cap);
    for_each_score(
        [&](int r, int, float& score) { score = fine_tanh(score * factors[r] * inverse); });
#pragma unroll
    for (float& factor : factors) factor = cap;
  }

  FMLA_DEVICE void scale_and_mask(const TileNote& note, float (&factors)[kThreadRows],
                                  RunningSoftmax (&softmax)[kThreadRows]) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      apply_factor(r, factors[r]);
      const int visible =
          min(note.visible, kTileTokens) + results_.grid.query_of(memory_.place, Loop::row(r));
      const uint64_t hidden = visible < kTileTokens ? ~uint64_t{0} << max(visible, 0) : 0;
      const uint64_t shown = (note.present & ~hidden) >> Scores::first_token();
#pragma unroll
      for (int t = 0; t < kThreadTokens; ++t) {
        if (!(shown >> Scores::token_step(t) & 1)) scores_.at(r, t) = -kInfinity;
      }
      if (note.impossible) softmax[r].sum = kNan;
    }
  }

  // Returns the unit in which the value warps now count their sums.
  FMLA_DEVICE float weigh(const TileNote& note, float (&factors)[kThreadRows],
                          RunningSoftmax (&softmax)[kThreadRows], bool last) {
    float decay[kThreadRows], added[kThreadRows];
#pragma unroll
    for (float& factor : decay) factor = 1;
    if constexpr (kWeighsFirst) {
      const Scores unweighed = scores_;
      exponentiate(factors, softmax, added);
      bool suspect = false;
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r)
        suspect |= !(added[r] < kSafeSum) || is_extreme(softmax[r]);
      if (Scores::any_row(suspect)) {
        scores_ = unweighed;
        raise_maxima(factors, softmax, decay);
        exponentiate(factors, softmax, added);
      }
    } else {
      raise_maxima(factors, softmax, decay);
    }

    const float unit = kExpanded ? note.unit : 1, unit_change = kExpanded ? note.unit_change : 1;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (Scores::leads_rows()) ring_.decay[upper_.stage()][Loop::row(r)] = decay[r] * unit_change;
    }
    if constexpr (!kWeighsFirst) exponentiate(factors, softmax, added);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) softmax[r].sum += added[r];
    look_ahead(last);
    scores_.store_weights(memory_.weights(upper_.stage()));
    return unit;
  }

  FMLA_DEVICE void exponentiate(const float (&factors)[kThreadRows],
                                const RunningSoftmax (&softmax)[kThreadRows],
                                float (&added)[kThreadRows]) {
    for_each_score([&](int r, int t, float& score) {
      score = softmax[r].weight_of(score * factors[r]);
      added[r] = t ? added[r] + score : score;
    });
  }

  FMLA_DEVICE void raise_maxima(float (&factors)[kThreadRows],
                                RunningSoftmax (&softmax)[kThreadRows],
                                float (&decay)[kThreadRows]) {
    float highest[kThreadRows];
    const float slack =
        !Finisher<Loop, Source>::kWithPeaks && results_.options.max_logits ? 0 : kSlack;
    bool due = false;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      highest[r] = rounded_product(highest_of<0, kThreadTokens>(r), factors[r]) - kHeadroom;
      finisher_.note_peak(r, highest[r]);
      due |= highest[r] > softmax[r].max + slack || is_extreme(softmax[r]);
    }
    if (!kWeighsFirst && !Scores::any_row(due)) return;

    Scores::max_over_tokens(highest, memory_.exchange);
    // Each row decides for itself, so that its bits never depend on another.
    bool extreme = false;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      decay[r] = softmax[r].raise(highest[r] > softmax[r].max + slack ? highest[r] : -kInfinity);
      extreme |= is_extreme(softmax[r]);
    }
    if (any_lane(extreme)) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        if (is_extreme(softmax[r])) apply_factor(r, factors[r]);
      }
    }
  }

  // For such a row a score's factor is not fused into the subtraction of the maximum: it would
  // leave its rounding error in the exponent, which can overflow.
  static FMLA_DEVICE bool is_extreme(const RunningSoftmax& row) { return fabsf(row.max) > 256; }

  FMLA_DEVICE void apply_factor(int r, float& factor) {
#pragma unroll
    for (int t = 0; t < kThreadTokens; ++t) {
      scores_.at(r, t) = rounded_product(scores_.at(r, t), factor);
    }
    factor = 1;
  }

  template <int kBegin, int kEnd>
  FMLA_DEVICE float highest_of(int r) {
    if constexpr (kBegin + 1 == kEnd) {
      return scores_.at(r, kBegin);
    } else {
      constexpr int kMiddle = (kBegin + kEnd) / 2;
      return fmaxf(highest_of<kBegin, kMiddle>(r), highest_of<kMiddle, kEnd>(r));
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

  const LoopArguments<Source>& args_;
  const Results& results_;
  BlockMemory<Loop>& memory_;
  RingState<Loop::kUpperStages, Loop::kRows>& ring_;
  Cursor<Loop::kUpperStages> upper_;
  Cursor<kLowerStages> lower_;
  bool arrived_[2] = {};  // by Half, of the next tile
  Scores scores_;
  Finisher<Loop, Source> finisher_;
};

}  // namespace fmla
