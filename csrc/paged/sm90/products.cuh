// The two products of a warp's 16 query rows with some rows of a tile. Lane 4 * g + t holds the
// sums of rows g and g + 8, as s[4 * j + 2 * h + e] for row 8 * h + g and column 8 * j + 2 * t + e.
#pragma once

#include "common/sm90/mma.cuh"
#include "common/sm90/wgmma.cuh"
#include "paged/sm90/block.cuh"

namespace fmla::paged {

template <class Shape>
using QueryRegisters = uint4[Shape::kKeyChannels / 16];
template <class Shape>
using OutputRegisters = float[Shape::kValueChannels / kPassChannels][kPassChannels / 2];

// Each warp multiplies by itself, a unit at a time, and widens 8-bit numbers in its registers.
//
// A matrix load gives a lane four neighbouring bytes where a product wants two pairs, 8 apart. The
// other operand is ordered to match: the queries' channels, and for values along tokens the keys.
template <class Shape>
struct WarpProducts {
  using Element = typename Shape::Element;
  using Keys = typename Shape::Keys;
  using Values = typename Shape::Values;
  static constexpr bool kByGroup = false;
  static constexpr int kTokens = Shape::kUnitRows, kSteps = kTokens / kStepTokens;
  static constexpr bool kTokensInFours = Shape::kEncoded && Values::kAlongTokens;
  // The outputs of 16 channels are those of the even ones, then those of the odd ones.
  static constexpr bool kChannelsInFours = Shape::kEncoded && !Values::kAlongTokens;

  // The token of column 8 * j + 2 * t + e.
  static FMLA_DEVICE int token(int j, int t, int e) {
    return kTokensInFours ? j / 2 * 16 + 4 * t + j % 2 * 2 + e : 8 * j + 2 * t + e;
  }

  static FMLA_DEVICE void score(float (&s)[kTokens / 2], QueryRegisters<Shape>& q, uint32_t keys,
                                int row) {
    const uint32_t lane = lane_id();
    const uint32_t first =
        keys + Keys::offset(row + token(lane / 16, lane % 8 / 2, lane % 2), lane / 8 % 2);
#pragma unroll
    for (float& x : s) x = 0;
#pragma unroll
    for (int run = 0; run < Keys::kRuns; run += 2) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 m = load_matrices(Keys::runs_on(first, run) + step * Keys::kStepBytes);
        float* const sums = s + 8 * step;
        if constexpr (Shape::kEncoded) {
          multiply_in_warp<Element>(sums, q[run], widen(m.x));
          multiply_in_warp<Element>(sums + 4, q[run], widen(m.z));
          multiply_in_warp<Element>(sums, q[run + 1], widen(m.y));
          multiply_in_warp<Element>(sums + 4, q[run + 1], widen(m.w));
        } else {
          multiply_in_warp<Element>(sums, q[run / 2], {m.x, m.y});
          multiply_in_warp<Element>(sums + 4, q[run / 2], {m.z, m.w});
        }
      }
    }
  }

  static FMLA_DEVICE void add(OutputRegisters<Shape>& o, uint4 (&p)[kSteps], const Source& source,
                              uint32_t values, int row) {
    if constexpr (Values::kAlongTokens) {
      add_columns(o, p, source, values, row);
    } else {
      add_rows(o, p, values, row);
    }
  }

 private:
  static FMLA_DEVICE uint2 widen(uint32_t codes) { return Shape::Number::widen(codes); }

  static FMLA_DEVICE float* sums_of(OutputRegisters<Shape>& o, int column) {
    return o[column / kPassChannels] + column % kPassChannels / 2;
  }

  static FMLA_DEVICE void add_rows(OutputRegisters<Shape>& o, uint4 (&p)[kSteps], uint32_t values,
                                   int row) {
    const uint32_t first = values + Values::offset(row + lane_id() % 16, lane_id() / 16);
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
  static FMLA_DEVICE void add_columns(OutputRegisters<Shape>& o, uint4 (&p)[kSteps],
                                      const Source& source, uint32_t values, uint32_t row) {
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
};

// The four warps of a warpgroup multiply together, 64 tokens at a time.
template <class Shape>
struct GroupProducts {
  using Element = typename Shape::Element;
  static constexpr bool kByGroup = true, kChannelsInFours = false;
  static constexpr int kTokens = 64, kSteps = kTokens / kStepTokens;

  static FMLA_DEVICE int token(int j, int t, int e) { return 8 * j + 2 * t + e; }

  static FMLA_DEVICE void score(float (&s)[kTokens / 2], QueryRegisters<Shape>& q, uint32_t keys,
                                int row) {
    const auto first = Operand<Major::kInner>::at(keys + row * kLineBytes, 8 * kLineBytes);
    pin(s), pin(q);
    begin_products();
    multiply<Element, false>(s, q[0], first);
#pragma unroll
    for (int run = 2; run < Shape::Keys::kRuns; run += 2) {
      multiply<Element>(s, q[run / 2], first + Shape::Keys::runs_on(0, run));
    }
    commit_products();
    wait_products<0>(s);
  }

  static FMLA_DEVICE void add(OutputRegisters<Shape>& o, uint4 (&p)[kSteps], const Source&,
                              uint32_t values, int row) {
    using Values = typename Shape::Values;
    const auto first = Operand<Major::kOuter>::at(values + row * kLineBytes, 8 * kLineBytes);
    pin(o), pin(p);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int chunk = 0; chunk < Values::kRuns / kLineRuns; ++chunk) {
        multiply<Element>(o[chunk], p[step],
                          first + (chunk * Values::kChunkBytes + step * Values::kStepBytes));
      }
    }
    commit_products();
    wait_products<0>(o);
  }
};

}  // namespace fmla::paged
