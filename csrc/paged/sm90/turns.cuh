// One warp's way through a shared piece, where the products are the bound. A step's values go in
// one batch with the next step's keys. The warpgroups take turns at batches, so that one weighs
// while the other multiplies.
#pragma once

#include "paged/sm90/weigher.cuh"

namespace fmla::paged {

FMLA_DEVICE void take_turn(int group) { sync_threads_at<2 * kGroupThreads>(4 + group); }
FMLA_DEVICE void pass_turn(int group) { arrive_at<2 * kGroupThreads>(5 - group); }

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

  // Whether its tile has come, and needs no fence and no mask. It does not wait.
  FMLA_DEVICE bool is_usual(const Memory<Shape>& memory) const {
    // The note is read only after the answer: a load beside the test can overtake it.
    const volatile TileNote& note = memory.notes[stage.entry()];
    return memory.stages.has_contents(stage) && note.plain && (Shape::kWidens || note.boxed);
  }
};

// A lone warp pays dearly for each branch, so a usual step takes the short way round the loop. The
// warps of a warpgroup may differ on that, but must come back to the very same products: an inner
// loop with a copy of them gives wrong sums.
template <class Shape, class Products>
FMLA_DEVICE void attend_in_turns(const Arguments& args, Memory<Shape>& memory, const Piece& piece,
                                 int warp, const QueryRows<Shape>& queries, Sums<Shape>& sums,
                                 Products products, typename Memory<Shape>::Stage& stage) {
  using Softmax = Weigher<Shape, Products>;
  constexpr int kTokens = Products::kTokens;
  Softmax weigher(args, memory, piece, warp, queries, sums);
  const int group = uniform(warp / kGroupWarps);
  int left = steps_of<Shape, kTokens>(piece) - 1;
  SharedStep<Shape> at{stage, uniform(piece.begin_tile), 0};
  typename Softmax::Scores s;
  typename Softmax::Weights weights;
  bool plain, usual;
  const auto wait_for = [&](auto coming) {
    memory.stages.wait_for_contents(coming);
    products.fence_runs(coming.entry());
    plain = weigher.is_plain(coming.entry());
    usual = !any_lane(!plain || !weigher.may_keep_maxima());
  };

  wait_for(at.stage);
  products.wait_for_keys();
  if (group == 1) take_turn(group);
  products.start_score(s, memory.keys(at.stage), at.row);
  pass_turn(group);
  products.template finish_score<0>(s);
  weigher.run(s, plain, at.stage.entry(), at.tile, at.row, weights);
  if (left > 0) wait_for(at.next().stage);
#pragma unroll 1
  while (left > 0) {
    const SharedStep<Shape> last = at;
    const auto finish_add = [&] {
      products.finish_add(sums, weights);
      memory.stages.drained[last.stage.entry()].arrive_for_warp(1, at.row == 0);
    };
    at = at.next(), --left;
    products.wait_for_keys();
    take_turn(group);
    pin(sums.chunks), pin(weights);
    products.start_score(s, memory.keys(at.stage), at.row);
    products.wait_for_values();
    products.start_add(sums, weights, memory.values(last.stage), last.row);
    pass_turn(group);
    products.template finish_score<1>(s);

    bool weighed = false;
    if (usual) {
      if (!Shape::kOverlaps) finish_add();
      const bool goes_on = (left > 0) & at.next().is_usual(memory);
      typename Softmax::Scores w;
      float added[2];
      const bool fits = weigher.try_maxima(s, w, added);
      if (!Shape::kOverlaps) weigher.pack(w, weights);
      const auto keep = [&] {
        if (Shape::kOverlaps) pin(w), finish_add(), weigher.pack(w, weights);
      };
      if (!any_lane(!(goes_on & fits))) {
        keep(), weigher.count(added);
        continue;
      }
      keep();
      weighed = !any_lane(!fits);
      if (weighed) weigher.count(added);
    } else {
      finish_add();
    }
    if (!weighed) weigher.run(s, plain, at.stage.entry(), at.tile, at.row, weights);
    if (left > 0) wait_for(at.next().stage);
  }
  if (group == 0) take_turn(group);
  products.add(sums, weights, args.values, memory.values(at.stage), at.row);
  memory.stages.release(stage = at.stage);
}

}  // namespace fmla::paged
