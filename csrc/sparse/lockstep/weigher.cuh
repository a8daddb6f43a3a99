// The warpgroup that keeps the running softmax, and writes the rows' log-sum-exps.
#pragma once

#include "common/softmax.cuh"
#include "sparse/lockstep/block.cuh"

namespace fmla::lockstep {

template <class Shape>
class Weigher {
 public:
  FMLA_DEVICE Weigher(const Arguments& args, Memory<Shape>& memory)
      : args_(args), results_(args.results), memory_(memory) {}

  FMLA_DEVICE void run(const Place& place, const Share& share) {
    wait_for_previous_kernel();
    for_each_piece(args_, place, share, [&](const Piece& piece) {
      const Row row = piece.heads.row(own_row());
      const bool has_sink = piece.slot == Partials::kWhole && row.live;
      const float sink =
          has_sink ? element_or(results_.options.sink, row.head, -kInfinity) : -kInfinity;
      RunningSoftmax softmax;
#pragma unroll 1
      for (int left = piece.tiles; left > 0; --left, ++tile_) {
        await(kScored, tile_);
        weigh(softmax, memory_.handed[tile_ % 2]);
        give(kWeighed, tile_);
      }
      finish(softmax, sink, row, piece.slot);
    });
  }

 private:
  // A row has kLanes lanes, and each of those has kRuns runs of four tokens.
  static constexpr int kLanes = kGroupThreads / Shape::kRows, kRuns = kTileTokens / 4 / kLanes;

  static FMLA_DEVICE int own_row() { return threadIdx.x % kGroupThreads / kLanes; }
  static FMLA_DEVICE int own_run(int i) { return i * kLanes + threadIdx.x % kLanes; }
  static FMLA_DEVICE bool leads_row() { return own_run(0) == 0; }

  FMLA_DEVICE void weigh(RunningSoftmax& softmax, Handed<Shape>& handed) const {
    float scores[kRuns][4], highest = -kInfinity;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      read_scores(handed, own_run(i), scores[i]);
      highest = fmaxf(highest,
                      fmaxf(fmaxf(scores[i][0], scores[i][1]), fmaxf(scores[i][2], scores[i][3])));
    }
    for (int mask = 1; mask < kLanes; mask *= 2)
      highest = fmaxf(highest, from_lane_xor(highest, mask));
    const float decay = softmax.raise(highest);
    if (leads_row()) handed.decay[own_row()] = decay;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
#pragma unroll
      for (float& score : scores[i]) score = softmax.admit(score);
      write_weights(handed, own_run(i), scores[i]);
    }
  }

  // In base 2.
  FMLA_DEVICE void read_scores(const Handed<Shape>& handed, int run, float (&scores)[4]) const {
    float4 parts[kQuarters];
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) parts[i] = handed.scores[i][own_row()][run];
    const uint32_t present = memory_.present[tile_ % (2 * kStages)][run / 4] >> run % 4 * 4;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto part = [&](int i) { return (&parts[i].x)[j]; };
      const float sum = (part(0) + part(1)) + (part(2) + part(3));
      scores[j] = present >> j & 1 ? rounded_product(sum, results_.q.scale * kLog2E) : -kInfinity;
    }
  }

  static FMLA_DEVICE void write_weights(Handed<Shape>& handed, int run, const float (&x)[4]) {
    const auto write = [&](int term, auto pack) {
      handed.weights[term][own_row()][run] = {pack(x[0], x[1]), pack(x[2], x[3])};
    };
    write(0, [](float a, float b) {
      return Float16::pack(a * (1 << kHeadroom), b * (1 << kHeadroom));
    });
    if constexpr (Shape::kRopeIsValue) write(1, Bfloat16::pack), write(2, rest_beyond_bfloat16);
  }

  FMLA_DEVICE void finish(RunningSoftmax softmax, float sink, const Row& row, int slot) const {
    for (int mask = 1; mask < kLanes; mask *= 2) softmax.sum += from_lane_xor(softmax.sum, mask);
    if (leads_row()) memory_.normaliser[own_row()] = softmax.normaliser(sink);
    sync_warp();
    give(kNormalised);
    if (leads_row() && slot != Partials::kWhole) {
      results_.partials.lse[slot * Shape::kRows + own_row()] = softmax.log2_sum();
    } else if (leads_row() && row.live) {
      softmax.store_statistics(results_.q, row);
    }
    sync_warp();
  }

  const Arguments& args_;
  const Results& results_;
  Memory<Shape>& memory_;
  uint32_t tile_ = 0;  // counts the block's
};

}  // namespace fmla::lockstep
