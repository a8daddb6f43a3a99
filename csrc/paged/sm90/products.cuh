// The two products of a warp's 16 query rows with some rows of a tile. Scores lie as sums do.
#pragma once

#include "common/sm90/mma.cuh"
#include "common/sm90/wgmma.cuh"
#include "paged/sm90/queries.cuh"
#include "paged/sm90/sums.cuh"
#include "paged/sm90/widener.cuh"

namespace fmla::paged {

// Each warp multiplies by itself, a unit at a time, and widens 8-bit numbers in its registers.
//
// A matrix load gives a lane four neighbouring bytes where a product wants two pairs, 8 apart. The
// other operand is ordered to match: the queries' channels, and for values along tokens the keys.
template <class Shape>
class WarpProducts {
 public:
  using Element = typename Shape::Element;
  using Keys = typename Shape::Keys;
  using Values = typename Shape::Values;
  static constexpr bool kByGroup = false;
  static constexpr int kTokens = Shape::kUnitRows, kSteps = kTokens / kStepTokens;
  static constexpr bool kTokensInFours = Shape::kEncoded && Values::kAlongTokens;

  FMLA_DEVICE WarpProducts(const QueryRows<Shape>& queries, uint32_t room)
      : q_(queries), room_(room) {}

  // The token of column 8 * j + 2 * t + e.
  static FMLA_DEVICE int token(int j, int t, int e) {
    return kTokensInFours ? j / 2 * 16 + 4 * t + j % 2 * 2 + e : 8 * j + 2 * t + e;
  }

  FMLA_DEVICE void score(float (&s)[kTokens / 2], uint32_t keys, int row) const {
    const uint32_t lane = lane_id();
    const uint32_t first =
        keys + Keys::offset(row + token(lane / 16, lane % 8 / 2, lane % 2), lane / 8 % 2);
#pragma unroll
    for (float& x : s) x = 0;
#pragma unroll
    for (int run = 0; run < Keys::kRuns; run += 2) {
      const uint4 q = q_.fetch(room_, Shape::kEncoded ? run : run / 2);
      const uint4 next_q = Shape::kEncoded ? q_.fetch(room_, run + 1) : q;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 m = load_matrices(Keys::runs_on(first, run) + step * Keys::kStepBytes);
        float* const sums = s + 8 * step;
        if constexpr (Shape::kEncoded) {
          multiply_in_warp<Element>(sums, q, widen(m.x));
          multiply_in_warp<Element>(sums + 4, q, widen(m.z));
          multiply_in_warp<Element>(sums, next_q, widen(m.y));
          multiply_in_warp<Element>(sums + 4, next_q, widen(m.w));
        } else {
          multiply_in_warp<Element>(sums, q, {m.x, m.y});
          multiply_in_warp<Element>(sums + 4, q, {m.z, m.w});
        }
      }
    }
  }

  static FMLA_DEVICE void add(Sums<Shape>& o, uint4 (&p)[kSteps], const Source& source,
                              uint32_t values, int row) {
    if constexpr (Values::kAlongTokens) {
      add_columns(o, p, source, values, row);
    } else {
      add_rows(o, p, values, row);
    }
  }

 private:
  static FMLA_DEVICE uint2 widen(uint32_t codes) { return Shape::Number::widen(codes); }

  static FMLA_DEVICE float* sums_of(Sums<Shape>& o, int column) {
    constexpr int kColumns = Sums<Shape>::kChunkColumns;
    return o.chunks[column / kColumns] + column % kColumns / 2;
  }

  static FMLA_DEVICE void add_rows(Sums<Shape>& o, uint4 (&p)[kSteps], uint32_t values, int row) {
    const uint32_t lane = lane_id();
    const uint32_t first = values + Values::offset(row + lane % 16, lane / 16);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int run = 0; run < Values::kRuns; run += 2) {
        const uint4 m =
            load_matrices_transposed(Values::runs_on(first, run) + step * Values::kStepBytes);
        const auto add_run = [&](int column, uint2 b) {
          if constexpr (Shape::kEncoded) {
            const uint2 low = widen(transpose_bytes(b.x)), high = widen(transpose_bytes(b.y));
            multiply_in_warp<Element>(sums_of(o, 2 * column), p[step], {low.x, high.x});
            multiply_in_warp<Element>(sums_of(o, 2 * column + 8), p[step], {low.y, high.y});
          } else {
            multiply_in_warp<Element>(sums_of(o, column), p[step], b);
          }
        };
        add_run(8 * run, {m.x, m.y});
        add_run(8 * run + 8, {m.z, m.w});
      }
    }
  }

  // A unit is two runs of each channel.
  static FMLA_DEVICE void add_columns(Sums<Shape>& o, uint4 (&p)[kSteps], const Source& source,
                                      uint32_t values, uint32_t row) {
    static_assert(kTokens == 2 * Values::kRunTokens);
    const uint32_t lane = lane_id();
    const uint32_t first = values + Values::offset(source, lane / 16 * 8 + lane % 8,
                                                   row / Values::kRunTokens + lane / 8 % 2);
#pragma unroll
    for (int channel = 0; channel < Shape::kValueChannels; channel += 16) {
      const uint4 m = load_matrices(first + (channel << source.line_bits));
      if constexpr (Shape::kEncoded) {
        multiply_in_warp<Element>(sums_of(o, channel), p[0], widen(m.x));
        multiply_in_warp<Element>(sums_of(o, channel + 8), p[0], widen(m.z));
        multiply_in_warp<Element>(sums_of(o, channel), p[1], widen(m.y));
        multiply_in_warp<Element>(sums_of(o, channel + 8), p[1], widen(m.w));
      } else {
        multiply_in_warp<Element>(sums_of(o, channel), p[0], {m.x, m.y});
        multiply_in_warp<Element>(sums_of(o, channel + 8), p[0], {m.z, m.w});
      }
    }
  }

  const QueryRows<Shape>& q_;
  const uint32_t room_;  // the warp's own shared memory
};

// The four warps of a warpgroup multiply together. Where registers are short they take fewer tokens
// at a time, and keep half of the queries' channels in their own shared memory.
template <class Shape, int kTokens_>
class GroupProducts {
 public:
  using Element = typename Shape::Element;
  static constexpr bool kByGroup = true;
  static constexpr int kTokens = kTokens_, kSteps = kTokens / kStepTokens;

  // `widened` counts the steps that the wideners have had, and this piece's are added.
  FMLA_DEVICE GroupProducts(QueryRows<Shape>& queries, Memory<Shape>& memory, const Piece& piece,
                            int warp, bool shared, uint32_t& widened)
      : q_(queries.steps), memory_(memory), room_(memory.exchange.own(warp - warp % kGroupWarps)) {
    if constexpr (Shape::kWidens) {
      stride_ = shared ? 1 : 2;
      keys_at_ = values_at_ = Steps::Cursor(widened + (shared ? 0 : uniform(warp / kGroupWarps)));
      widened += steps_of<Shape, kTokens>(piece);
    }
    if constexpr (kHeldSteps < kQuerySteps) {
      fence_for_async_units();
      sync_threads_at<kGroupThreads>(6 + warp / kGroupWarps);
    }
  }

  static FMLA_DEVICE int token(int j, int t, int e) { return 8 * j + 2 * t + e; }

  FMLA_DEVICE void score(float (&s)[kTokens / 2], uint32_t keys, int row) {
    wait_for_keys(), start_score(s, keys_of(keys, row)), finish_score<0>(s);
  }

  FMLA_DEVICE void add(Sums<Shape>& o, uint4 (&p)[kSteps], const Source&, uint32_t values,
                       int row) {
    wait_for_values(), start_add(o, p, values_of(values, row)), finish_add(o, p);
  }

  FMLA_DEVICE void wait_for_keys() const {
    if constexpr (Shape::kWidens) memory_.wide_keys.wait_for_contents(keys_at_);
  }

  FMLA_DEVICE Operand<Major::kInner> keys_of(uint32_t keys, int row) const {
    return Operand<Major::kInner>::at(
        Shape::kWidens ? Wide::keys(memory_, keys_at_) : keys + row * kLineBytes, 8 * kLineBytes);
  }

  FMLA_DEVICE void start_score(float (&s)[kTokens / 2], Operand<Major::kInner> first) const {
    const auto parked = Operand<Major::kInner>::at(room_, Queries::kParkedBytes).fresh();
    pin(s);
    begin_products();
    multiply<Element, false>(s, q_[0], first);
#pragma unroll
    for (int step = 1; step < kQuerySteps; ++step) {
      const auto channels = first + Keys::runs_on(0, 2 * step);
      if (step < kHeldSteps) {
        multiply<Element>(s, q_[step], channels);
      } else {
        multiply<Element>(s, parked + Queries::Parked::runs_on(0, 2 * (step - kHeldSteps)),
                          channels);
      }
    }
    commit_products();
  }

  template <int kInFlight>
  FMLA_DEVICE void finish_score(float (&s)[kTokens / 2]) {
    wait_products<kInFlight>(s);
    if constexpr (Shape::kWidens) release(memory_.wide_keys, keys_at_);
  }

  FMLA_DEVICE void wait_for_values() const {
    if constexpr (Shape::kWidens) memory_.wide_values.wait_for_contents(values_at_);
  }

  // Of a shared piece's next batch, whose values are widened after its keys. It does not wait.
  FMLA_DEVICE bool has_operands() const {
    return !Shape::kWidens || memory_.wide_values.has_contents(values_at_);
  }

  FMLA_DEVICE Operand<Major::kOuter> values_of(uint32_t values, int row) const {
    return Operand<Major::kOuter>::at(
        Shape::kWidens ? Wide::values(memory_, values_at_) : values + row * kLineBytes,
        8 * kLineBytes, Values::kChunkBytes);
  }

  // With kEarly, so many of the weights go in a batch of their own, and are free sooner.
  template <int kEarly = 0>
  FMLA_DEVICE void start_add(Sums<Shape>& o, uint4 (&p)[kSteps],
                             Operand<Major::kOuter> first) const {
    constexpr int kLines = Sums<Shape>::kChunkColumns / 64;
    pin(o.chunks), pin(p);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int chunk = 0; chunk < Sums<Shape>::kChunks; ++chunk) {
        multiply<Element>(
            o.chunks[chunk], p[step],
            first + (chunk * kLines * Values::kChunkBytes + step * Values::kStepBytes));
      }
      if (step + 1 == kEarly) commit_products();
    }
    commit_products();
  }

  FMLA_DEVICE void finish_add(Sums<Shape>& o, uint4 (&p)[kSteps]) {
    wait_products<0>(o.chunks, p);
    if constexpr (Shape::kWidens) release(memory_.wide_values, values_at_);
  }

 private:
  using Wide = Widened<Shape>;
  using Keys = std::conditional_t<Shape::kWidens, typename Wide::Keys, typename Shape::Keys>;
  using Values = std::conditional_t<Shape::kWidens, typename Wide::Values, typename Shape::Values>;
  using Queries = QueryRows<Shape>;
  static constexpr int kQuerySteps = Queries::kSteps, kHeldSteps = Queries::kHeldSteps;

  // A warpgroup that has a step to itself arrives for the other too.
  FMLA_DEVICE void release(Steps& ring, Steps::Cursor& at) const {
    ring.drained[at.entry()].arrive_for_warp(stride_);
    at.advance(stride_);
  }

  const uint4 (&q_)[kQuerySteps];
  Memory<Shape>& memory_;
  const uint32_t room_;  // the warpgroup's own shared memory
  Steps::Cursor keys_at_, values_at_;
  int stride_ = 1;  // from one of its steps to the next
};

}  // namespace fmla::paged
