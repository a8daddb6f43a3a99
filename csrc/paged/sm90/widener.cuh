// Warpgroup products take 16-bit numbers from shared memory. Over an 8-bit cache, a fourth
// warpgroup widens the tiles of pieces with many rows, a step at a time and ahead of the attenders.
#pragma once

#include "paged/sm90/block.cuh"

namespace fmla::paged {

// Where widened steps lie. Keys and values have a ring each, since keys are free again sooner.
template <class Shape>
struct Widened {
  using Keys = Rows<Shape::kSharedTokens, Shape::kKeyChannels, 2>;
  using Values = Rows<Shape::kSharedTokens, Shape::kValueChannels, 2>;

  // The attenders and the wideners call it before a piece. The last one has then left the exchange
  // and the rings, so neither side can mistake a phase that it has skipped. Shared pieces use no
  // exchange and skip no phase, so between two of them the wideners run on.
  static FMLA_DEVICE void begin_piece(const PieceQueue& queue, PieceQueue::Cursor at) {
    if (any_lane(!queue.shared_again[at.entry()])) sync_threads<3, 3 * kGroupThreads>();
  }

  static FMLA_DEVICE uint32_t keys(const Memory<Shape>& memory, Steps::Cursor at) {
    constexpr int kFirst = Shape::kRoomBytes - Shape::kWideBytes;
    return memory.exchange.own(0) + kFirst + at.entry() * (Shape::kWideBytes / 2);
  }

  static FMLA_DEVICE uint32_t values(const Memory<Shape>& memory, Steps::Cursor at) {
    return keys(memory, at) + Shape::kSharedTokens * Keys::kRowBytes;
  }
};

template <class Shape>
class Widener {
 public:
  static FMLA_DEVICE void run(const Work& work, Memory<Shape>& memory) {
    uint32_t tiles = 0;  // of the pieces before
    Steps::Cursor at;
    for (PieceQueue::Cursor next; memory.queue.wait_for_piece(next); memory.queue.release(next)) {
      const Piece& piece = memory.queue.pieces[next.entry()];
      const Stage stage(tiles);
      tiles = uniform(tiles + piece.end_tile - piece.begin_tile);
      if (any_lane(work.has_few_rows(piece.item.request))) continue;
      Wide::begin_piece(memory.queue, next);
      if (Shape::kSharedTokens != Shape::kGroupTokens && any_lane(is_shared(piece))) {
        widen_piece<Shape::kSharedTokens>(memory, piece, stage, at);
      } else {
        widen_piece<Shape::kGroupTokens>(memory, piece, stage, at);
      }
    }
  }

 private:
  using Wide = Widened<Shape>;
  using Stage = typename Memory<Shape>::Stage;

  template <int kTokens>
  static FMLA_DEVICE void widen_piece(Memory<Shape>& memory, const Piece& piece, Stage stage,
                                      Steps::Cursor& at) {
    // The attenders of a shared piece want a step's values with the next step's keys, so one
    // fence serves both.
    const int lag = Shape::kSharedTokens == Shape::kGroupTokens ? uniform(is_shared(piece))
                                                                : kTokens == Shape::kSharedTokens;
    const int steps = steps_of<Shape, kTokens>(piece);
    uint32_t source = 0;
#pragma unroll 1
    for (int step = 0;; ++step) {
      const uint32_t row = static_cast<uint32_t>(step) % (Shape::kRows / kTokens) * kTokens;
      const uint32_t keys = memory.keys(stage) + row * Shape::Keys::kPitch;
      Barrier& keys_filled = memory.wide_keys.filled[at.entry()];
      if (step < steps) {
        memory.stages.wait_for_contents(stage);
        widen<kTokens, typename Shape::Keys, typename Wide::Keys>(keys, Wide::keys(memory, at),
                                                                  memory.wide_keys, at);
        if (!lag || step == 0) fence_for_async_units(), keys_filled.arrive_for_warp();
      } else if (!lag) {
        break;
      }
      if (step >= lag) {
        const Steps::Cursor behind = lag ? at.previous() : at;
        widen<kTokens, typename Shape::Values, typename Wide::Values>(
            (lag ? source : keys) + Shape::kKeyBytes, Wide::values(memory, behind),
            memory.wide_values, behind);
        fence_for_async_units();
        keys_filled.arrive_for_warp(1, lag && step < steps);
        memory.wide_values.filled[behind.entry()].arrive_for_warp();
      }
      if (step == steps) break;
      source = keys, at.advance();
      if (row + kTokens == Shape::kRows) stage.advance();
    }
  }

  // Channels come out in the order that the queries have. A warp takes 8 of every 32 rows.
  template <int kTokens, class From, class To>
  static FMLA_DEVICE void widen(uint32_t source, uint32_t target, const Steps& ring,
                                Steps::Cursor at) {
    const uint32_t lane = fresh_lane_id();
    const uint32_t row = threadIdx.x / kWarpSize % kGroupWarps * 8 + lane % 8;
    source += From::offset(row, lane / 8), target += To::offset(row, lane / 8);
    constexpr int kPassRows = 8 * kGroupWarps;
    constexpr int kRowLoads = From::kRuns / 4, kLoads = kTokens / kPassRows * kRowLoads;
    constexpr int kAhead = std::min(kLoads, Shape::kCrowded ? 2 : 4);  // as registers allow
    const auto load = [&](int i) {
      return load_matrices(From::runs_on(source, i % kRowLoads * 4) +
                           i / kRowLoads * kPassRows * From::kPitch);
    };
    const auto store = [&](int i, int run, uint32_t first, uint32_t second) {
      const uint2 a = Shape::Number::widen(first), b = Shape::Number::widen(second);
      store_matrices(
          To::runs_on(target, i % kRowLoads * 8 + run) + i / kRowLoads * kPassRows * To::kPitch,
          {a.x, a.y, b.x, b.y});
    };
    uint4 codes[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) codes[i] = load(i);
    ring.wait_for_room(at);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      uint4& m = codes[i % kAhead];
      store(i, 0, m.x, m.y), store(i, 4, m.z, m.w);
      if (i + kAhead < kLoads) m = load(i + kAhead);
    }
  }
};

}  // namespace fmla::paged
