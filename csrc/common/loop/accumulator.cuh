// A value warpgroup adds up its half of the channels of P V, and writes them out.
#pragma once

#include "common/fold.cuh"
#include "common/loop/expander.cuh"

namespace fmla {

template <class Loop, class Source>
class Accumulator {
 public:
  FMLA_DEVICE Accumulator(const LoopArguments<Source>& arguments, BlockMemory<Loop>& memory,
                          Half half)
      : args_(arguments),
        results_(arguments.results),
        memory_(memory),
        ring_(memory.ring),
        half_(half) {}

  FMLA_DEVICE void run() {
    memory_.wait_for_share();
    if constexpr (Source::kFolds) {
      for (int left = uniform(memory_.share.segments()); left > 0; --left) fold_segment();
    } else {
      add_segments();
    }
  }

 private:
  using Output = typename Loop::Output;
  using Layout = typename Output::Layout;
  static constexpr int kThreadRows = Layout::kThreadRows;
  // Where a warp has all of 64 rows, each lane looks after two of them for the others.
  static constexpr bool kManyRows = kThreadRows > 8;

  static constexpr bool kExpands = Loop::Storage::kEncoded && !Loop::kDirect;

  FMLA_DEVICE void add_segments() {
    Output output;
    for (int left = uniform(memory_.share.segments()), first = true;; --left, first = false) {
      if (left > 0) {
        if constexpr (Loop::kQueriesInRing) upper_.advance();
        if constexpr (kExpands) expand(0);
      }
      // Storing after that gives the scorer a tile for the time of the stores.
      if (kExpands && !first) deliver(output, ring_.note(lower_.count - 1).destination);
      if (left == 0) return;

      output = {};
      while (true) {
        if constexpr (kExpands) {
          if (!uniform(ring_.note(lower_.count).last)) expand(1);
        }
        add_tile(output);
        if (uniform(ring_.note(lower_.count).last)) break;
        release();
      }
      normalise(output, memory_.share.segments() - left);
      const Destination destination = ring_.note(lower_.count).destination;
      release();
      if constexpr (!kExpands) deliver(output, destination);
    }
  }

  FMLA_DEVICE void fold_segment() {
    Output total;
    while (true) {
      Output piece;
      bool last;
      for (int tiles = 1;; ++tiles, release()) {
        add_tile(piece);
        last = uniform(ring_.note(lower_.count).last);
        if (last || tiles == folded_tiles(Loop::kRows)) break;
      }
      release_lower();  // the loader is waiting for it
      ring_.normalised[pieces_.stage()].wait(pieces_.phase());
      FoldFactors factors[kThreadRows];
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r)
        factors[r] = memory_.buffers.folds[pieces_.stage()][Layout::row(r)];
      const Destination destination = ring_.note(lower_.count).destination;
      pieces_.advance(), release_upper();

#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) total.fold(r, factors[r].step, piece);
      if (!last) continue;
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) total.scale(r, factors[r].normaliser);
      return deliver(total, destination);
    }
  }

  FMLA_DEVICE void expand(uint32_t ahead) {
    const uint32_t count = half_ == kUpper ? upper_.count : lower_.count;
    expand_tile(memory_, args_.format, half_, {count + ahead}, lower_.count + ahead);
  }

  FMLA_DEVICE void add_tile(Output& output) {
    const auto ready = [&](float unit_change) {
      ring_.weighted[upper_.stage()].wait(upper_.phase());
      scale(output, ring_.decay[upper_.stage()], unit_change);
      fence_for_async_units();  // of the weights, since the scorer has less time for it
      const Half turn = Loop::kLowerFirst ? half_ : kLower;
      if (Loop::kTakesTurns || turn == kUpper)
        ring_.turn[turn][upper_.stage()].wait(upper_.phase());
    };
    if constexpr (Loop::kDirect) {
      // These warps read the copied tokens themselves, so they must see the copies land.
      ring_.filled[kUpper][upper_.stage()].wait(upper_.phase());
      output.accumulate(memory_.buffers, memory_.stages[upper_.stage()], half_, args_.format,
                        ready);
    } else {
      ready(1);
      output.issue(memory_.weights(upper_.stage()).along_channels(),
                   half_ == kUpper ? memory_.upper[upper_.stage()].along_tokens()
                                   : memory_.lower[lower_.stage()].along_tokens());
      // The lower half has a stage less, so it goes first and is not slowed by the upper one.
      if constexpr (Loop::kLowerFirst) {
        ring_.turn[kUpper][upper_.stage()].arrive_if(half_ == kLower && lane_id() == 0);
      }
      output.wait();
    }
  }

  // Most tiles raise no row's maximum, and then there is nothing to do.
  FMLA_DEVICE void scale(Output& output, const float (&by_row)[Loop::kRows], float common) {
    bool needed = common != 1;
#pragma unroll
    for (int r = 0; r < (kManyRows ? 2 : kThreadRows); ++r) {
      needed |= by_row[kManyRows ? 2 * lane_id() + r : Layout::row(r)] != 1;
    }
    if (!any_lane(needed)) return;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) output.scale(r, by_row[Layout::row(r)] * common);
  }

  FMLA_DEVICE void release() { release_lower(), release_upper(); }

  FMLA_DEVICE void release_lower() {
    if (!Loop::kDirect && half_ == kLower) ring_.drained[kLower][lower_.stage()].arrive_for_warp();
  }

  // And moves on to the next tile.
  FMLA_DEVICE void release_upper() {
    ring_.drained[kUpper][upper_.stage()].arrive_for_warp();
    upper_.advance(), lower_.advance();
  }

  FMLA_DEVICE void normalise(Output& output, uint32_t segment) {
    const auto wait = [&] {
      ring_.normalised[segment % Loop::kUpperStages].wait(segment / Loop::kUpperStages % 2);
    };
    const int slot = uniform(ring_.note(lower_.count).destination.slot);
    if (slot != Partials::kWhole && writes_bfloat16()) return fit_float16(output, slot, wait);
    wait();
    scale(output, ring_.normaliser[upper_.stage()], own_unit(output));
  }

  // What the sums count, where the scorer does not know it.
  static FMLA_DEVICE float own_unit(const Output& output) {
    if constexpr (Loop::kDirect) return output.unit();
    return 1;
  }

  FMLA_DEVICE void deliver(Output& output, const Destination destination) {
    const int slot = uniform(destination.slot);
    if (slot == Partials::kWhole && writes_bfloat16()) {
      store_whole<Bfloat16>(output, destination.request);
    } else if (slot == Partials::kWhole) {
      store_whole<Float16>(output, destination.request);
    } else if (writes_bfloat16() && !Source::kFolds) {
      store_piece<Float16, uint16_t>(output, destination);
    } else {
      store_piece<float, float>(output, destination);
    }
    memory_.recorder.when_on(args_.timeline, [&] { record(); });
  }

  FMLA_DEVICE void record() {
    auto& recorder = memory_.recorder;
    const int index = args_.request_at(memory_.share.begin.request + recorder.items);
    recorder.end_item(args_.timeline, results_.q, args_.source.request(index),
                      lower_.count - recorder.tiles);
  }

  FMLA_DEVICE int first_channel() const { return half_ * (kValueWidth / 2); }

  template <class Result>
  FMLA_DEVICE void store_whole(Output& output, const Request& request) const {
    const auto offset_of = [&](int block_row) {
      const Row row = results_.grid.row(memory_.place, request, block_row);
      return row.live ? row.offset(results_.q.out) + first_channel() : -1;
    };
    int64_t offsets[2];
    if constexpr (kManyRows) {
      for (int i = 0; i < 2; ++i) offsets[i] = offset_of(2 * fresh_lane_id() + i);
    }
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int64_t offset =
          kManyRows ? from_lane(offsets[r % 2], Layout::row(r) / 2) : offset_of(Layout::row(r));
      uint16_t* const target = results_.q.out.data + offset;
      if constexpr (kMayPrefill<Loop, Source> && Loop::kRows == 64) {
        output.template store<Result>(r, target, offset >= 0, L2Policy::kEvictFirst);
      } else {
        output.template store<Result>(r, target, offset >= 0);
      }
    }
  }

  template <class Result, class T>
  FMLA_DEVICE void store_piece(Output& output, const Destination& destination) const {
    T* const rows = reinterpret_cast<T*>(results_.partials.out) +
                    destination.slot * Loop::kRows * kValueWidth + first_channel();
    constexpr bool kWithPadding = Loop::kDirect && !Loop::kFp8Scores;  // spares a register
    const int live = results_.q.queries * results_.q.group - memory_.place.first_row;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int row = Layout::row(r);
      output.template store<Result>(r, rows + row * kValueWidth, kWithPadding || row < live);
    }
  }

  // The normalisers go into the units, so the sums are measured while the scorer finds those.
  template <class Wait>
  FMLA_DEVICE void fit_float16(Output& output, int slot, Wait wait_for_normalisers) const {
    float* const units = results_.partials.units + slot * Loop::kRows * Partials::kRowUnits +
                         half_ * kGroupWarps + Output::unit_index();
    int exponents[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      // A power of two short of float16's limit, so that rounding cannot reach it.
      exponents[r] = unit_exponent(exponent_above(output.largest_in_warp(r)) + 1);
    }
    wait_for_normalisers();
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      output.scale(r, power_of_two(-exponents[r]));
      units[Layout::row(r) * Partials::kRowUnits] =
          power_of_two(exponents[r]) *
          (ring_.normaliser[upper_.stage()][Layout::row(r)] * own_unit(output));
    }
  }

  FMLA_DEVICE bool writes_bfloat16() const {
    if constexpr (Loop::Storage::kEncoded) return results_.q.out_dtype == Dtype::kBfloat16;
    return std::is_same_v<typename Loop::Element, Bfloat16>;
  }

  const LoopArguments<Source>& args_;
  const Results& results_;
  BlockMemory<Loop>& memory_;
  RingState<Loop::kUpperStages, Loop::kRows>& ring_;
  const Half half_;
  Cursor<Loop::kUpperStages> upper_;
  Cursor<kLowerStages> lower_;
  Cursor<Loop::kUpperStages> pieces_;  // that have been folded
};

}  // namespace fmla
