// One warp's way through a shared piece, where the products are the bound. A step's values go in
// one batch with the next step's keys. The warpgroups take turns at batches, so that one weighs
// while the other multiplies.
#pragma once

#include "paged/sm90/weigher.cuh"

namespace fmla::paged {

FMLA_DEVICE void take_turn(int group) { sync_threads_at<2 * kGroupThreads>(4 + group); }
FMLA_DEVICE void pass_turn(int group) { arrive_at<2 * kGroupThreads>(5 - group); }

// Of one batch.
struct Operands {
  Operand<Major::kInner> keys;
  Operand<Major::kOuter> values;
};

template <class Shape>
struct SharedStep {
  typename Memory<Shape>::Stage stage;
  int tile, row;

  FMLA_DEVICE SharedStep next() const {
    SharedStep after{stage, tile,
                     Shape::kSharedTokens < Shape::kRows ? row ^ Shape::kSharedTokens : 0};
    after.tile += after.row == 0, after.stage.advance(after.row == 0);
    return after;
  }

  // Whether its tile has come, and needs no mask. It does not wait.
  FMLA_DEVICE bool is_usual(const Memory<Shape>& memory) const {
    // The note is read only after the answer: a load beside the test can overtake it.
    const volatile bool& plain = memory.notes[stage.entry()].plain;
    return memory.stages.has_contents(stage) && plain;
  }
};

// A lone warp pays dearly for each branch, so a usual step stays in the inner loop. The warps of a
// warpgroup may differ on that, but must come back to the very same products: a second copy of them
// gives wrong sums. The first step joins the outer loop, since a second copy of its weighing would
// push a short item's code out of the instruction cache.
template <class Shape, class Products>
FMLA_DEVICE void attend_in_turns(const Arguments& args, Memory<Shape>& memory, const Piece& piece,
                                 int warp, const QueryRows<Shape>& queries, Sums<Shape>& sums,
                                 Products products, typename Memory<Shape>::Stage& stage) {
  using Softmax = Weigher<Shape, Products>;
  constexpr int kTokens = Products::kTokens;
  // Narrow tokens are bound by the softmax, which is faster if the two seldom weigh at once.
  // Beside wideners it is slower, and the turn passes best halfway through it.
  constexpr bool kPassesLate = Shape::kNarrow;
  constexpr bool kPassesHalfway = kPassesLate && Shape::kWidens && !Shape::kOptions;
  Softmax weigher(args, memory, piece, warp, queries, sums);
  const int group = uniform(warp / kGroupWarps);
  int left = steps_of<Shape, kTokens>(piece) - 1;
  SharedStep<Shape> at{stage, uniform(piece.begin_tile), 0};
  typename Softmax::Scores s;
  typename Softmax::Weights weights;
  bool plain;
  const auto wait_for = [&](auto coming) {
    memory.stages.wait_for_contents(coming);
    plain = weigher.is_plain(coming.entry());
  };
  const auto next_operands = [&] {
    Operands next{products.keys_of(memory.keys(at.next().stage), at.next().row),
                  products.values_of(memory.values(at.stage), at.row)};
    next.keys.pin(), next.values.pin();
    return next;
  };

  wait_for(at.stage);
  products.wait_for_keys();
  if (group == 1) take_turn(group);
  products.start_score(s, products.keys_of(memory.keys(at.stage), at.row));
  pass_turn(group);
  pin(sums.chunks);
  products.template finish_score<0>(s);
  release_queries(memory, stage);
  float added[2] = {};
  const auto weigh = [&] {
    weigher.run(s, plain, at.stage.entry(), at.tile, at.row, weights, added);
  };

  // The scores take the registers of all but the last weights, whose product hides the wait.
  const auto values_first = [&] {
#pragma unroll 1
    while (true) {
      weigh();
      if (left == 0) break;
      weigher.count(added);
      const auto operands = next_operands();
      take_turn(group);
      products.template start_add<Products::kSteps - 1>(sums, weights, operands.values);
      at = at.next(), --left;
      wait_for(at.stage);
      wait_products<1>();
      products.start_score(s, operands.keys);
      pass_turn(group);
      wait_products<1>(sums.chunks);
      // For `stream`, a tile's release also says that the next one's keys are free.
      Barrier& drained = memory.stages.drained[at.stage.previous().entry()];
      drained.arrive_for_warp(1, !args.streams);
      products.template finish_score<0>(s);
      drained.arrive_for_warp(1, args.streams);
      sync_warp();  // or the compiler takes the whole kernel as divergent
    }
  };
  const auto keys_first = [&] {
    bool fits = false;
#pragma unroll 1
    while (true) {
      if (any_lane(!fits)) weigh();
      if (left == 0) break;
      wait_for(at.next().stage);
      products.wait_for_keys(), products.wait_for_values();
      const bool usual = !any_lane(!(plain & weigher.may_keep_maxima()));
      auto operands = next_operands();
      bool goes_on;
#pragma unroll 1
      do {
        take_turn(group);
        pin(sums.chunks), pin(weights);
        products.start_score(s, operands.keys);
        products.start_add(sums, weights, operands.values);
        if (!kPassesLate) pass_turn(group);
        weigher.count(added);
        const SharedStep<Shape> last = at;
        at = at.next(), --left;
        const auto finish_add = [&](bool passes) {
          products.finish_add(sums, weights);
          if (passes) pass_turn(group);
          memory.stages.drained[last.stage.entry()].arrive_for_warp(1, at.row == 0);
        };
        products.template finish_score<1>(s);
        if (!usual) {
          finish_add(kPassesLate), fits = false;
          sync_warp();  // or the compiler takes the whole loop as divergent
          break;
        }
        // If registers allow it looks first, and the compiler then begins to weigh before the wait.
        constexpr bool kLooksFirst = !(Shape::kWidens && Shape::kOptions) || kTokens <= 64;
        const auto look = [&] { return (left > 0) & at.next().is_usual(memory); };
        const bool next_is_usual = kLooksFirst && look();
        finish_add(kPassesLate && !kPassesHalfway);
        operands = next_operands();
        fits = weigher.try_maxima(s, weights, added);
        // No weight has a sign, so this only makes the pass wait for one.
        if (kPassesHalfway) pass_turn(group - (weights[Products::kSteps / 2 - 1].x >> 31));
        goes_on = fits & products.has_operands() & (kLooksFirst ? next_is_usual : look());
      } while (!any_lane(!goes_on));
    }
  };
  if constexpr (Shape::kHoldsTwoSteps) {
    keys_first();
  } else {
    values_first();
  }
  weigher.count(added);
  if (group == 0) take_turn(group);
  products.add(sums, weights, args.values, memory.values(at.stage), at.row);
  memory.stages.release(stage = at.stage);
}

}  // namespace fmla::paged
