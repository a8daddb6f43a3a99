// One warp's way through the tiles of one piece.
#pragma once

#include "paged/sm90/weigher.cuh"

namespace fmla::paged {

template <class Shape, class Products>
class Attender {
 public:
  using Stage = typename Memory<Shape>::Stages::Cursor;

  FMLA_DEVICE Attender(const Arguments& arguments, Memory<Shape>& memory, const Piece& piece,
                       int warp, QueryRows<Shape>& queries, Sums<Shape>& sums,
                       const Products& products)
      : args_(arguments),
        memory_(memory),
        piece_(piece),
        warp_(warp),
        sums_(sums),
        products_(products),
        weigher_(arguments, memory, piece, warp, queries, sums) {}

  FMLA_DEVICE void run(Stage& stage) {
    if constexpr (Products::kByGroup) {
      if (any_lane(is_shared(piece_))) return run_shared(stage);
    }
    run_own(stage);
  }

 private:
  using Scores = typename Weigher<Shape, Products>::Scores;
  using Weights = typename Weigher<Shape, Products>::Weights;
  static constexpr int kTokens = Products::kTokens;

  FMLA_DEVICE uint32_t keys(Stage stage) const {
    return shared_address(&memory_.tiles[stage.entry()]);
  }

  FMLA_DEVICE uint32_t values(Stage stage) const { return keys(stage) + Shape::kKeyBytes; }

  FMLA_DEVICE void fence_runs(Stage stage) const {
    if (Products::kByGroup && !Shape::kEncoded && any_lane(!memory_.notes[stage.entry()].boxed)) {
      fence_for_async_units();
    }
  }

  // Memory is the bound here, so a tile is given up as soon as can be.
  FMLA_DEVICE void run_own(Stage& stage) {
    const Seat seat(args_.work, piece_.item, warp_);
    const bool few = !Products::kByGroup && (Shape::kGroupProducts || seat.few);
    const bool idle = !Products::kByGroup && seat.first_row >= piece_.item.rows;
    const bool halves = Shape::kTileSteps > 1 && !few &&
                        (Products::kByGroup || piece_.item.rows <= seat.group_rows());
    const int rows = few ? kTokens : halves ? Shape::kRows / 2 : Shape::kRows;
    const int first_row = uniform(few ? (seat.head << piece_.token_bits) +
                                            (warp_ % kGroupWarps >> piece_.item.head_bits) * kTokens
                                  : halves ? warp_ / kGroupWarps * rows
                                           : 0);
    const int end_row = few || halves ? first_row + rows : Shape::kRows;
    // Bit 0 for the even tiles, and bit 1 for the odd.
    const int turns = uniform(idle ? 0 : seat.alternates && !halves ? 1 << warp_ / kGroupWarps : 3);
    const int end = uniform(piece_.end_tile);
    for (int tile = uniform(piece_.begin_tile); tile < end; ++tile) {
      memory_.stages.wait_for_contents(stage);
      if (turns >> (tile & 1) & 1) {
        fence_runs(stage);
#pragma unroll 1
        for (int row = first_row; row < end_row; row += kTokens) {
          const bool plain = weigher_.is_plain(stage.entry());
          Scores s;
          Weights weights;
          products_.score(s, keys(stage), row);
          weigher_.run(s, plain, stage.entry(), tile, row, weights);
          products_.add(sums_, weights, args_.values, values(stage), row);
          if (Products::kByGroup) break;
        }
      }
      memory_.stages.release(stage);
    }
  }

  // A step of a shared piece.
  struct Place {
    Stage stage;
    int tile, row;

    FMLA_DEVICE Place next() const {
      Place after{stage, tile, Shape::kTileSteps > 1 ? row ^ kTokens : 0};
      after.tile += after.row == 0, after.stage.advance(after.row == 0);
      return after;
    }
  };

  // The warpgroups take turns at the products, so that one weighs while the other multiplies.
  static FMLA_DEVICE void take_turn(int group) { sync_threads_at<2 * kGroupThreads>(4 + group); }
  static FMLA_DEVICE void pass_turn(int group) { arrive_at<2 * kGroupThreads>(5 - group); }

  // The products are the bound here. A step's values go in one batch with the next step's keys.
  //
  // A lone warp pays dearly for each branch, so a usual step takes the short way round the loop.
  // The warps of a warpgroup may differ on that, but must come back to the very same products: an
  // inner loop with a copy of them gives wrong sums.
  FMLA_DEVICE void run_shared(Stage& stage) {
    const int group = uniform(warp_ / kGroupWarps);
    int left = steps_of<Shape>(piece_) - 1;
    Place at{stage, uniform(piece_.begin_tile), 0};
    Scores s;
    Weights weights;
    bool plain, usual;
    const auto wait_for = [&](Stage coming) {
      memory_.stages.wait_for_contents(coming);
      fence_runs(coming);
      plain = weigher_.is_plain(coming.entry());
      usual = !any_lane(!plain || !weigher_.may_keep_maxima());
    };

    wait_for(at.stage);
    products_.wait_for_keys();
    if (group == 1) take_turn(group);
    products_.start_score(s, keys(at.stage), at.row);
    pass_turn(group);
    products_.template finish_score<0>(s);
    weigher_.run(s, plain, at.stage.entry(), at.tile, at.row, weights);
    if (left > 0) wait_for(at.next().stage);
#pragma unroll 1
    while (left > 0) {
      const Place last = at;
      const auto finish_add = [&] {
        products_.finish_add(sums_, weights);
        memory_.stages.drained[last.stage.entry()].arrive_for_warp(1, at.row == 0);
      };
      at = at.next(), --left;
      products_.wait_for_keys();
      take_turn(group);
      pin(sums_.chunks), pin(weights);
      products_.start_score(s, keys(at.stage), at.row);
      products_.wait_for_values();
      products_.start_add(sums_, weights, values(last.stage), last.row);
      pass_turn(group);
      products_.template finish_score<1>(s);

      bool weighed = false;
      if (usual) {
        if (!Shape::kOverlaps) finish_add();
        const bool goes_on = (left > 0) & is_usual(at.next().stage);
        Scores w;
        float added[2];
        const bool fits = weigher_.try_maxima(s, w, added);
        const auto keep = [&] {
          if (Shape::kOverlaps) pin(w), finish_add();
          weigher_.pack(w, weights);
        };
        if (!any_lane(!(goes_on & fits))) {
          keep(), weigher_.count(added);
          continue;
        }
        keep();
        weighed = !any_lane(!fits);
        if (weighed) weigher_.count(added);
      } else {
        finish_add();
      }
      if (!weighed) weigher_.run(s, plain, at.stage.entry(), at.tile, at.row, weights);
      if (left > 0) wait_for(at.next().stage);
    }
    if (group == 0) take_turn(group);
    products_.add(sums_, weights, args_.values, values(at.stage), at.row);
    memory_.stages.release(stage = at.stage);
  }

  // Whether a tile has come, and needs no fence and no mask. It does not wait.
  FMLA_DEVICE bool is_usual(Stage stage) const {
    const bool filled = memory_.stages.has_contents(stage);
    const TileNote note = memory_.notes[stage.entry()];
    return filled & note.plain & (Shape::kEncoded | note.boxed);
  }

  const Arguments& args_;
  Memory<Shape>& memory_;
  const Piece& piece_;
  const int warp_;
  Sums<Shape>& sums_;
  Products products_;
  Weigher<Shape, Products> weigher_;
};

}  // namespace fmla::paged
