// A warp's running results for 16 query rows, and how they leave the block. Lane 4 * g + t holds
// row 8 * h + g and column 8 * j + 2 * t + e of each chunk as element 4 * j + 2 * h + e.
#pragma once

#include "paged/sm90/seat.cuh"

namespace fmla::paged {

template <class Shape>
class Sums {
 public:
  static constexpr int kChunkColumns = Shape::kValueChannels % 128 ? 64 : 128;
  static constexpr int kChunks = Shape::kValueChannels / kChunkColumns;

  float chunks[kChunks][kChunkColumns / 2];
  RunningSoftmax softmax[2];  // each lane sums its own tokens
  float units[2];             // what a row's sums count, if tokens have scales
  float value_factor;  // read early: in `finish` it would wait behind the next piece's queries

  FMLA_DEVICE void clear(float unit) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      softmax[h] = {}, units[h] = unit;
      for_each_pair(h, [](int, float& x, float& y) { x = y = 0; });
    }
  }

  FMLA_DEVICE void scale(int h, float factor) {
    for_each_pair(h, [&](int, float& x, float& y) { x *= factor, y *= factor; });
  }

  // All the attenders call it.
  FMLA_DEVICE void finish(const Arguments& args, Exchange<Shape>& exchange, const Piece& shared,
                          int warp) {
    const Piece piece = shared;
    const Seat seat(args.work, piece.item, warp);
    // Among so many consecutive warps, those that are `apart` have the same rows of the same head.
    const int warps = uniform(seat.alternates ? kAttenders : kGroupWarps);
    int apart = uniform(seat.few ? 1 << piece.item.head_bits : kGroupWarps);
    const int rank = warp & (warps - 1);
    for (RunningSoftmax& row : softmax) row.sum = sum_over_row(row.sum);
    const bool shared_rows = apart < warps;
    // Not a vote, whose predicate the widest kernels would spill.
    int halves = uniform(piece.item.rows > 8 ? 2 : 1), first_half = 0;
    if (!Shape::kCrowded && shared_rows && halves == 2) {
      // Two such warps trade, so that each is left with 8 of the rows.
      first_half = (rank & apart) > 0;
      if (first_half) swap_halves();
      sync_attenders();
      post(1, exchange, warp);
      sync_attenders();
      take(0, exchange, warp ^ apart);
      halves = 1, apart *= 2;
    }
#pragma unroll
    for (int h = 0; h < (Shape::kCrowded ? 2 : 1); ++h) {
      if (h == halves || !shared_rows) break;
      sync_attenders();
#pragma unroll 1
      for (int half = warps / 2; half >= apart; half /= 2) {
        const int place = 2 * (rank & (half - 1)) + warp - rank;
        if (rank >= half && rank < 2 * half) post(h, exchange, place);
        sync_attenders();
        if (rank < half) take(h, exchange, place);
        sync_attenders();
      }
    }
    if (rank >= apart) return;
    const int index = piece.item.index(seat.head, seat.row(first_half + lane_id() % 2));
    store(halves, RowTarget(args.work.results, piece, index), exchange.own(warp),
          Shape::kWidens && !seat.few);
  }

 private:
  static constexpr int kPairs = Shape::kValueChannels / 8;  // of a row, in a lane

  // A row in global memory, and the factor on its sums.
  struct Output {
    uint64_t channels;  // 0 for a row that is not live
    float by;
    bool widened;  // whether the values came from the wideners

    // The row's four lanes store side by side.
    template <class Words>
    FMLA_DEVICE void store(int i, Words words) const {
      store_global_if(channels, channels + (4 * i + lane_id() % 4) * sizeof(Words), words);
    }
  };

  FMLA_DEVICE float unit(int h) const { return Shape::kTokenScales ? units[h] : 1; }
  FMLA_DEVICE float& at(int h, int pair, int e) {
    return chunks[8 * pair / kChunkColumns][8 * pair % kChunkColumns / 2 + 2 * h + e];
  }

  template <class Visit>
  FMLA_DEVICE void for_each_pair(int h, Visit visit) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) visit(pair, at(h, pair, 0), at(h, pair, 1));
  }

  FMLA_DEVICE void swap_halves() {
    const auto swap = [](auto& a, auto& b) {
      const auto first = a;
      a = b, b = first;
    };
    swap(softmax[0], softmax[1]), swap(units[0], units[1]);
    for_each_pair(
        0, [&](int pair, float& x, float& y) { swap(x, at(1, pair, 0)), swap(y, at(1, pair, 1)); });
  }

  FMLA_DEVICE void post(int h, Exchange<Shape>& exchange, int place) {
    if (lane_id() % 4 == 0) {
      exchange.statistics[place][lane_id() / 4] = {softmax[h].max, softmax[h].sum, unit(h)};
    }
    for_each_pair(h, [&](int pair, float x, float y) { exchange.pair(place, pair) = {x, y}; });
  }

  FMLA_DEVICE void take(int h, Exchange<Shape>& exchange, int place) {
    const float4 other = exchange.statistics[place][lane_id() / 4];
    const float own = softmax[h].raise(other.x) * unit(h), weight = softmax[h].weight_of(other.x);
    softmax[h].sum += weight * other.y, units[h] = 1;
    const float theirs = weight * other.z;
    for_each_pair(h, [&](int pair, float& x, float& y) {
      const float2 sums = exchange.pair(place, pair);
      x = own * x + theirs * sums.x, y = own * y + theirs * sums.y;
    });
  }

  // Lanes with an odd number have the target of the second row, so that both are placed at once.
  FMLA_DEVICE void store(int halves, const RowTarget& target, uint32_t own, bool widened) {
    const bool second = lane_id() % 2, live = target.live() && second < halves;
    const bool leads = live && lane_id() % 4 < 2;
    const RunningSoftmax row{second ? softmax[1].max : softmax[0].max,
                             second ? softmax[1].sum : softmax[0].sum};
    float by = target.normaliser(row) * value_factor * (second ? unit(1) : unit(0));
    if (leads) target.store_statistics(row);
    if (any_lane(target.has_unit())) {
      const float tops[] = {largest(0), any_lane(halves > 1) ? largest(1) : 0};
      by = target.fit(second ? tops[1] : tops[0], by, leads);
    }
    const auto channels = live ? reinterpret_cast<uint64_t>(target.channels()) : 0;
    const Output outputs[] = {{from_team<4>(channels, 0), from_team<4>(by, 0), widened},
                              {from_team<4>(channels, 1), from_team<4>(by, 1), widened}};
    const auto for_each_row = [&](auto store_row) {
      store_row(0);
      if (halves > 1) store_row(1);
    };
    if (any_lane(target.is_float32())) {
      for_each_row([&](int h) { store_floats(h, outputs[h]); });
    } else if (any_lane(target.dtype() == Dtype::kBfloat16)) {
      for_each_row([&](int h) { store_pairs<Bfloat16>(h, outputs[h], own); });
    } else {
      for_each_row([&](int h) { store_pairs<Float16>(h, outputs[h], own); });
    }
  }

  FMLA_DEVICE float largest(int h) {
    float tops[2] = {};
    for_each_pair(h, [&](int, float x, float y) {
      tops[0] = fmaxf(tops[0], fabsf(x)), tops[1] = fmaxf(tops[1], fabsf(y));
    });
    return max_over_row(fmaxf(tops[0], tops[1]));
  }

  // Channels 16 * i + 4 * t and the three after. A warp's own products have the even ones first.
  FMLA_DEVICE float4 four(int h, int i, Output out) {
    const float a = at(h, 2 * i, 1) * out.by, b = at(h, 2 * i + 1, 0) * out.by;
    return {at(h, 2 * i, 0) * out.by, out.widened ? a : b, out.widened ? b : a,
            at(h, 2 * i + 1, 1) * out.by};
  }

  FMLA_DEVICE void store_floats(int h, Output out) {
    if constexpr (Shape::kChannelsInFours) {
#pragma unroll
      for (int i = 0; i < kPairs / 2; ++i) out.store(i, std::bit_cast<uint4>(four(h, i, out)));
    } else {
      for_each_pair(h, [&](int pair, float x, float y) {
        out.store(pair, std::bit_cast<uint2>(float2{x * out.by, y * out.by}));
      });
    }
  }

  // Pairs go through the warp's own shared memory, to come out as 16 bytes for each lane.
  template <class Result>
  FMLA_DEVICE void store_pairs(int h, Output out, uint32_t own) {
    const int lane = lane_id();
    if constexpr (Shape::kChannelsInFours) {
#pragma unroll
      for (int i = 0; i < kPairs / 2; ++i) {
        const float4 x = four(h, i, out);
        out.store(i, uint2{Result::pack(x.x, x.y), Result::pack(x.z, x.w)});
      }
    } else {
      const auto place = [&](int matrix, int g, int i) {
        return own + (i * kWarpSize + matrix * 8 + (g + 2 * matrix) % 8) * kRunBytes;
      };
      const auto packed = [&](int pair) {
        return Result::pack(at(h, pair, 0) * out.by, at(h, pair, 1) * out.by);
      };
#pragma unroll
      for (int i = 0; i < kPairs / 4; ++i) {
        store_matrices(place(lane / 8, lane % 8, i),
                       {packed(4 * i), packed(4 * i + 1), packed(4 * i + 2), packed(4 * i + 3)});
      }
      sync_warp();
      uint4 runs[kPairs / 4];
#pragma unroll
      for (int i = 0; i < kPairs / 4; ++i) runs[i] = load_shared(place(lane % 4, lane / 4, i));
#pragma unroll
      for (int i = 0; i < kPairs / 4; ++i) out.store(i, runs[i]);
      sync_warp();
    }
  }
};

}  // namespace fmla::paged
