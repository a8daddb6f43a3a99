// A warp's 16 query rows, in its registers as the products take them.
#pragma once

#include <cfloat>

#include "paged/sm90/seat.cuh"

namespace fmla::paged {

template <class Shape>
class QueryRows {
 public:
  static constexpr int kSteps = Shape::kKeyChannels / 16;
  // Where registers are short, the last channels lie in the warp's own shared memory: 8 rows, and
  // then the other 8.
  using Parked = Rows<8, Shape::kParkedChannels, 2>;
  static constexpr int kParkedBytes = 8 * Parked::kRowBytes;
  static constexpr int kHeldSteps = kSteps - Parked::kRuns / 2;

  uint4 steps[kSteps];
  float factors[2];  // from products to scores; positive after `convert`
  float slopes[2];

  FMLA_DEVICE void load_factors(const Arguments& args, const Item& item, const Seat& seat) {
    factors[0] = factors[1] = args.scoring.key_factor(item.first_head + seat.head);
    slopes[0] = slopes[1] = 0;
    if (!Shape::kOptions || !args.scoring.slopes.data) return;
    slopes[0] = args.scoring.slope(row_of(args.work.results, item, seat, 0));
    slopes[1] = args.scoring.slope(row_of(args.work.results, item, seat, 1));
  }

  // Starts the loads. Over an 8-bit cache a lane takes four neighbouring channels of each 16.
  FMLA_DEVICE void load(const ItemResults& results, const Item& item, const Seat& seat) {
    const Row rows[] = {row_of(results, item, seat, 0), row_of(results, item, seat, 1)};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto* const row =
          static_cast<const uint16_t*>(results.q.nope.data) + rows[h].offset(results.q.nope);
      using Pairs = std::conditional_t<Shape::kEncoded, uint2, uint32_t>;
      const Pairs* const pairs = reinterpret_cast<const Pairs*>(row) + lane_id() % 4;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint2& both = loaded_[h][step];
        if constexpr (Shape::kEncoded) {
          both = rows[h].live ? pairs[4 * step] : uint2{};
        } else {
          both = {rows[h].live ? pairs[8 * step] : 0, rows[h].live ? pairs[8 * step + 4] : 0};
        }
      }
    }
  }

  // In place of `load`, from a stage.
  FMLA_DEVICE void read(uint32_t stage, int warp) {
    using Staged = typename Shape::StagedQueries;
    const uint32_t lane = fresh_lane_id();
    const uint32_t first =
        stage + Staged::offset(warp * kWarpRows + lane % kWarpRows, lane / kWarpRows);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 m = load_matrices(Staged::runs_on(first, 2 * step));
      loaded_[0][step] = {m.x, m.z}, loaded_[1][step] = {m.y, m.w};
    }
  }

  // Makes `steps` of what was loaded, as numbers of the products' type. They take the sign of the
  // factors, so that a larger product is a larger score, and a masked one stays minus infinity.
  FMLA_DEVICE void convert(Dtype dtype) {
    const auto take_both = [&](uint32_t signs) {
      const auto flip = [&](uint32_t pair) { return pair ^ signs; };
      take(0, flip), take(1, flip);
    };
    const uint32_t signs = factors[0] < 0 ? 0x80008000 : 0;
    if (Shape::kEncoded && dtype == Dtype::kBfloat16) {
      factors[0] *= fit_float16(0), factors[1] *= fit_float16(1);
    } else if (Shape::kEncoded || any_lane(signs)) {
      // Wide loads must be moved. The compiler would do a plain move at once, and wait for them.
      take_both(signs);
    } else {
      take_both(0);
    }
    for (float& factor : factors) factor = fabsf(factor) < FLT_MIN ? FLT_MIN : fabsf(factor);
  }

  FMLA_DEVICE void park(uint32_t room) const {
#pragma unroll
    for (int step = kHeldSteps; step < kSteps; ++step)
      store_matrices(parked(room, step), steps[step]);
    if (kHeldSteps < kSteps) sync_warp();
  }

  FMLA_DEVICE uint4 fetch(uint32_t room, int step) const {
    return step < kHeldSteps ? steps[step] : load_matrices(parked(room, step));
  }

 private:
  static FMLA_DEVICE Row row_of(const ItemResults& results, const Item& item, const Seat& seat,
                                int h) {
    return item.row(results.group, item.index(seat.head, seat.row(h)));
  }

  static FMLA_DEVICE uint32_t parked(uint32_t room, int step) {
    const uint32_t row = lane_id() % kWarpRows;
    const uint32_t first = row / 8 * kParkedBytes + Parked::offset(row % 8, lane_id() / kWarpRows);
    return Parked::runs_on(room + first, 2 * (step - kHeldSteps));
  }

  template <class Convert>
  FMLA_DEVICE void take(int h, Convert convert) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      (h ? steps[step].y : steps[step].x) = convert(loaded_[h][step].x);
      (h ? steps[step].w : steps[step].z) = convert(loaded_[h][step].y);
    }
  }

  // Turns a bfloat16 row into float16 numbers below 2^15, and returns the power of two they count.
  FMLA_DEVICE float fit_float16(int h) {
    uint32_t largest = 0;
#pragma unroll
    for (const uint2& pairs : loaded_[h]) {
      largest = Bfloat16::larger(largest, Bfloat16::larger(pairs.x, pairs.y));
    }
    const float2 both = Bfloat16::unpack(largest);
    const float top = max_over_row(fmaxf(fabsf(both.x), fabsf(both.y)));
    const int unit = max(__float_as_int(top) >> 23, 15) - 14;  // its biased exponent
    const float inverse = copysignf(__int_as_float((254 - unit) << 23), factors[h]);
    take(h, [&](uint32_t pair) {
      const float2 x = Bfloat16::unpack(pair);
      return Float16::pack(x.x * inverse, x.y * inverse);
    });
    return __int_as_float(unit << 23);
  }

  uint2 loaded_[2][kSteps];
};

// Gives up the stage of a shared piece's queries, before that of its `first` tile. A product must
// have used them, or a fence have followed the loads: an arrival can overtake a load that waits
// behind the last piece's stores, and the copy engine then overwrites what it was to read.
template <class Shape>
FMLA_DEVICE void release_queries(Memory<Shape>& memory, typename Memory<Shape>::Stage first) {
  if (Shape::kStagesQueries) memory.stages.drained[first.previous().entry()].arrive_for_warp();
}

}  // namespace fmla::paged
