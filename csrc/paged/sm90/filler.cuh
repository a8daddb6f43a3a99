// A copier warp's stage: how it asks for a tile's boxes, and hands the tile over.
#pragma once

#include "paged/sm90/block.cuh"

namespace fmla::paged {

template <class Shape>
struct Filler {
  static constexpr int kArrivals = kWarpSize + kWarpArrivals;
  static constexpr int kLaneRows = Shape::kRows / kWarpSize;

  // Pages, or -1 for a token or box that no row of the item sees. For a tile in boxes a lane has
  // just one, for kLaneRows consecutive rows. Otherwise it has one for every 32nd row.
  struct Ids {
    bool boxed;
    int pages[kLaneRows];

    // Each pass of 32 rows in turn.
    FMLA_DEVICE int take() {
      const int page = pages[0];
#pragma unroll
      for (int pass = 1; pass < kLaneRows; ++pass) pages[pass - 1] = pages[pass];
      return page;
    }
  };

  const Arguments& args;
  Memory<Shape>& memory;
  typename Memory<Shape>::Stage stage{};

  // The tile that is copied in the place of one.
  static FMLA_DEVICE int rotated(const Piece& piece, int tile) {
    if (!Shape::kManyRows) return tile;
    tile += piece.rotation;
    return tile < piece.end_tile ? tile : tile - piece.end_tile + piece.begin_tile;
  }

  FMLA_DEVICE bool exists(uint32_t page) const { return page < args.work.batch.table.pages; }

  FMLA_DEVICE bool shares_tokens(const Item& item) const {
    return any_lane(args.work.shares_tokens(item));
  }

  FMLA_DEVICE int box_rows() const {
    return Shape::Values::kAlongTokens ? kStepTokens : args.box_rows;
  }

  // Three tiles on their way keep memory busy. More would only queue up in front of the block's
  // other loads, such as those of its next piece. With two stages to a copier, it can wait for its
  // last tile and never miss that phase. Beside wideners, six stages are too small to need it.
  FMLA_DEVICE void pace() const {
    if (Shape::kStages != 2 * kCopiers || Shape::kWidens) return;
    memory.stages.wait_for_contents(stage.previous(kCopiers));
  }

  // Its stage may have been filled again by the time this warp looks, but not drained again.
  FMLA_DEVICE void wait_for_tile_before() const {
    const auto at = stage.previous();
    while (any_lane(!memory.stages.filled[at.entry()].completes_soon(at.phase()) &
                    !memory.stages.drained[at.entry()].has_completed(at.phase()))) {
    }
  }

  // Waits for room first. If `paced`, the last values also wait for the tile before.
  template <bool kOneHead = false>
  FMLA_DEVICE void ask_for_boxes(Slot own, const Barrier& landed, L2Policy policy,
                                 bool paced = false) const {
    constexpr int kTogether = 4;
    const uint32_t keys = memory.keys(stage);
    const int rows = box_rows();
#pragma unroll 1
    for (int first = 0; first < Shape::kRows; first += kTogether * rows) {
      Slot slots[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const uint32_t lane = static_cast<uint32_t>(first + i * rows) / kLaneRows;
        slots[i] = {from_lane(own.page, lane), from_lane(own.place, lane),
                    kOneHead ? own.head : from_lane(own.head, lane)};
      }
      if (first == 0) memory.stages.wait_for_room(stage);
      const auto ask_for_keys = [&] {
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          Shape::Keys::copy_boxes(args.keys, keys, first + i * rows, slots[i],
                                  {args.key_map, landed, policy});
        }
      };
      if constexpr (Shape::kMayPace) {
        if (elect_lane()) ask_for_keys();
        sync_warp();
        if (paced && first + kTogether * rows == Shape::kRows) wait_for_tile_before();
      }
      if (elect_lane()) {
        if constexpr (!Shape::kMayPace) ask_for_keys();
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          Shape::Values::copy_boxes(args.values, keys + Shape::kKeyBytes, first + i * rows,
                                    slots[i], {args.value_map, landed, policy});
        }
      }
      sync_warp();
    }
  }

  FMLA_DEVICE void mark_all_present() const {
    if (const int lane = fresh_lane_id(); lane < kLaneRows) {
      memory.present[stage.entry()][lane] = ~0u;
    }
  }

  // Warpgroup products see what lanes copied only after a fence, which would slow an attender.
  static FMLA_DEVICE void show_to_products() {
    if (!Shape::kGroupProducts || Shape::kWidens) return;
    commit_copies();
    wait_copies<0>();
    fence_for_async_units();
  }

  FMLA_DEVICE Barrier& filled() const { return memory.stages.filled[stage.entry()]; }

  // The stage is full once the lanes' copies have landed, and so many bytes from the copy engine.
  FMLA_DEVICE void fill(uint32_t boxed_bytes) const {
    filled().arrive_after_copies();
    sync_warp();
    const bool elected = elect_lane();
    if (elected) filled().arrive_expecting(boxed_bytes);
    if (kWarpArrivals > 1) filled().arrive_if(!elected);
  }

  FMLA_DEVICE void hand_over(TileNote note, bool awaits_boxes) const {
    if (lane_id() == 0) memory.notes[stage.entry()] = note;
    fill(awaits_boxes ? sizeof(memory.tiles[0]) : 0);
  }
};

}  // namespace fmla::paged
