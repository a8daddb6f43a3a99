// The eight warps that attend. All take each step of a tile together.
#pragma once

#include "sparse/lockstep/scores.cuh"
#include "sparse/lockstep/values.cuh"

namespace fmla::lockstep {

template <class Shape>
class Team {
 public:
  FMLA_DEVICE Team(const Arguments& args, Memory<Shape>& memory)
      : args_(args), results_(args.results), memory_(memory), warp_(warp_id()) {}

  FMLA_DEVICE void run(const Place& place, const Share& share) {
    if (warp_ == 0) prepare_barriers();
    memory_.recorder.when_on(args_.timeline, [&] {
      wait_for_previous_kernel();
      memory_.recorder.begin(args_.timeline);
    });
    sync_team();
    for_each_piece(args_, place, share, [&](const Piece& piece) {
      attend(piece);
      memory_.recorder.when_on(args_.timeline, [&] {
        memory_.recorder.end_item(args_.timeline, results_.q, piece.heads.request, piece.tiles);
      });
    });
  }

 private:
  FMLA_DEVICE void prepare_barriers() {
    if (elect_lane()) {
      for (Barrier& filled : memory_.filled) filled.init(kCopyArrivals);
      for (Barrier& drained : memory_.drained) drained.init(kTeamWarps * kWarpArrivals);
      fence_for_async_units();
    }
    sync_warp();
    announce_barriers();
  }

  // Scores run a tile ahead of the values, so that the team does not wait for the weigher. But
  // values go first while that tile is still on its way, which leaves less to do after the last.
  FMLA_DEVICE void attend(const Piece& piece) {
    Scores<Shape> scores(warp_);
    scores.load_queries(results_.q, piece.heads);
    Values<Shape> values(warp_);
    const uint32_t end = cursor_.count + piece.tiles;
#pragma unroll 1
    for (Cursor<kStages> unscored = cursor_; cursor_.count != end;) {
      const bool pending = unscored.count != cursor_.count;
      if (!pending || (unscored.count != end && has_landed(unscored)))
        score(scores, unscored), unscored.advance();
      if (pending) add(values), cursor_.advance();
    }
    await(kNormalised);
    if (piece.slot == Partials::kWhole) return store_whole(values, piece.heads);
    store_piece(values, piece.heads, piece.slot * Shape::kRows);
  }

  FMLA_DEVICE bool has_landed(Cursor<kStages> tile) const {
    return any_lane(memory_.filled[tile.stage()].has_completed(tile.phase()));
  }

  FMLA_DEVICE void score(const Scores<Shape>& scores, Cursor<kStages> tile) const {
    memory_.filled[tile.stage()].wait(tile.phase());
    scores.compute(memory_.tiles[tile.stage()], memory_.handed[tile.count % 2]);
    give(kScored, tile.count);
  }

  FMLA_DEVICE void add(Values<Shape>& values) const {
    typename Values<Shape>::Widened widened;
    values.widen(memory_.tiles[cursor_.stage()], widened);
    memory_.drained[cursor_.stage()].arrive_for_warp();
    await(kWeighed, cursor_.count);
    values.add(widened, memory_.handed[cursor_.count % 2]);
  }

  FMLA_DEVICE void store_whole(Values<Shape>& values, const Heads& heads) const {
    values.template store<typename Shape::Element>(memory_, [&](int index) {
      const Row row = heads.row(index);
      return Target<uint16_t>{row.in(results_.q.out), row.live};
    });
  }

  FMLA_DEVICE void store_piece(Values<Shape>& values, const Heads& heads, int first_row) const {
    using Stored = std::conditional_t<Shape::kBfloat16, uint16_t, float>;
    const Partials& partials = results_.partials;
    const auto target = [&](int index) {
      return Target<Stored>{
          reinterpret_cast<Stored*>(partials.out) + (first_row + index) * kValueWidth,
          heads.row(index).live};
    };
    if constexpr (Shape::kBfloat16) {
      values.store_in_units(memory_, partials.units + first_row * Partials::kRowUnits, target);
    } else {
      values.template store<float>(memory_, target);
    }
  }

  const Arguments& args_;
  const Results& results_;
  Memory<Shape>& memory_;
  const int warp_;
  Cursor<kStages> cursor_;
};

}  // namespace fmla::lockstep
