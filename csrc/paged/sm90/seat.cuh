// How the eight attenders share a piece, and how they add up and write its results.
#pragma once

#include "paged/sm90/block.cuh"

namespace fmla::paged {

// With few query rows, each warp of a warpgroup takes one unit of a tile: another head, or other
// tokens. With many, each takes 16 rows and the whole tile. The second warpgroup takes further
// rows if there are any, and otherwise every other tile.
//
// Warps with the same rows of the same head are the ways of those rows.
class Seat {
 public:
  FMLA_DEVICE Seat(const Work& work, const Piece& piece, int warp)
      : work_(work), piece_(piece), warp_(warp) {}

  FMLA_DEVICE bool few() const { return work_.has_few_rows(piece_.item.request); }
  FMLA_DEVICE bool alternates() const { return piece_.item.rows <= group_rows(); }
  FMLA_DEVICE int unit() const { return warp_ % kGroupWarps; }
  FMLA_DEVICE int group() const { return warp_ / kGroupWarps; }
  FMLA_DEVICE int head() const { return head_of_unit(piece_.item, warp_); }

  FMLA_DEVICE int first_row() const {
    return (few() ? 0 : unit() * kWarpRows) + (alternates() ? 0 : group() * group_rows());
  }

  // The item's index of one of this warp's rows.
  FMLA_DEVICE int index(int row) const { return piece_.item.index(head(), first_row() + row); }

  // Merges the ways' running softmaxes, of a lane's two rows, and writes the statistics. Turns
  // `factors` on this warp's sums into those that make them terms of the result.
  FMLA_DEVICE void normalise(Exchange& exchange, const RunningSoftmax (&own)[2],
                             float (&factors)[2]) const {
    const Ways ways = this->ways();
    const int g = lane_id() / 4, t = lane_id() % 4;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float sum = sum_over_row(own[h].sum);
      if (t == 0) exchange.softmax[warp_][8 * h + g] = {own[h].max, sum};
    }
    ways.sync();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto posted = [&](int way) {
        return way < ways.count ? exchange.softmax[ways.warp(way)][8 * h + g]
                                : float2{-kInfinity, 0};
      };
      const float2 a = posted(t), b = posted(t + 4);
      RunningSoftmax all{max_over_row(fmaxf(a.x, b.x))};
      all.sum = sum_over_row(a.y * all.weight_of(a.x) + b.y * all.weight_of(b.x));
      const RowTarget target(work_.results, piece_, index(8 * h + g));
      factors[h] *= all.weight_of(own[h].max) * target.normaliser(all);
      if (t == 0 && ways.own == 0 && target.live()) target.store_statistics(all);
    }
  }

  // Two neighbouring terms of a row. The swizzle spreads a warp's rows over the banks.
  FMLA_DEVICE void post(Exchange& exchange, int row, int channel, float2 terms) const {
    reinterpret_cast<float2*>(exchange.sums[warp_][row])[channel / 2 ^ row % 4 * 4] = terms;
  }

  // Adds up and writes what the ways have posted. 16 lanes take a row.
  FMLA_DEVICE void write(Exchange& exchange, int first_channel) const {
    const Ways ways = this->ways();
    const int rows = uniform(min(piece_.item.rows - first_row(), kWarpRows));
    const int vector = lane_id() % 16, channel = first_channel + 4 * vector;
    void* const targets = RowTarget(work_.results, piece_, index(lane_id() % 16)).channels();
    const bool whole = piece_.slot == Partials::kWhole;
    ways.sync();
#pragma unroll 1
    for (int pair = 2 * ways.own; pair < rows; pair += 2 * ways.count) {
      const int row = pair + lane_id() / 16;
      void* const target = pointer_from_lane(targets, row);
      float4 sum{};
#pragma unroll
      for (int way = 0; way < kAttenders; ++way) {
        if (way >= ways.count) continue;
        const float4 x = exchange.sums[ways.warp(way)][row][vector ^ row % 4 * 2];
        sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
      }
      if (row >= rows) continue;
      if (whole) {
        static_cast<uint2*>(target)[channel / 4] = work_.results.q.out_dtype == Dtype::kBfloat16
                                                       ? pack<Bfloat16>(sum)
                                                       : pack<Float16>(sum);
      } else {
        static_cast<float4*>(target)[channel / 4] = sum;
      }
    }
    ways.sync();
  }

  // Over the four lanes that hold a row.
  static FMLA_DEVICE float max_over_row(float x) {
    x = fmaxf(x, from_lane_xor(x, 1));
    return fmaxf(x, from_lane_xor(x, 2));
  }

  static FMLA_DEVICE float sum_over_row(float x) {
    x += from_lane_xor(x, 1);
    return x + from_lane_xor(x, 2);
  }

 private:
  struct Ways {
    int count, own, first_warp, step;

    FMLA_DEVICE int warp(int way) const { return first_warp + way * step; }

    FMLA_DEVICE void sync() const {
      if (count > 1) {
        sync_threads<1, kAttenders * kWarpSize>();
      } else {
        sync_warp();
      }
    }
  };

  FMLA_DEVICE int group_rows() const { return few() ? kWarpRows : kGroupWarps * kWarpRows; }

  FMLA_DEVICE Ways ways() const {
    const int step = uniform(few() ? 1 << piece_.item.head_bits : kGroupWarps);
    const int warps = uniform(alternates() ? kAttenders : kGroupWarps), shift = __ffs(step) - 1;
    const int own = (warp_ & (warps - 1)) >> shift;
    return {warps >> shift, own, warp_ - own * step, step};
  }

  template <class Element>
  static FMLA_DEVICE uint2 pack(float4 x) {
    return {Element::pack(x.x, x.y), Element::pack(x.z, x.w)};
  }

  const Work& work_;
  const Piece& piece_;
  const int warp_;
};

}  // namespace fmla::paged
