// What the warps of a paged-attention block have in common: the shape of a tile, the kernel's
// arguments, and its shared memory.
#pragma once

#include <bit>
#include <type_traits>

#include "common/sm90/recorder.cuh"
#include "paged/scores.cuh"
#include "paged/sm90/deal.cuh"
#include "paged/sm90/layouts.cuh"
#include "paged/sm90/start.cuh"

namespace fmla::paged {

// A walker and the copiers make up the first warpgroup. The next two attend.
constexpr int kCopiers = kGroupWarps - 1, kAttenders = 2 * kGroupWarps;
constexpr int kWarps = kGroupWarps + kAttenders;                     // without wideners
constexpr int kWarpRows = 16, kGroupRows = kGroupWarps * kWarpRows;  // query rows
constexpr int kFewRows = 2 * kWarpRows;  // the most for which warps multiply by themselves
constexpr int kPostedPieces = 4, kMostStages = 8;

// A tile is four units of rows, so that each warp of a warpgroup can take one. A unit has at least
// 4 KiB of keys.
constexpr int tile_rows(int key_bytes) { return key_bytes > kLineBytes ? 64 : 128; }

template <class Number_, int kKeys, int kValues, template <int, int, int> class KeyLayout = Rows,
          template <int, int, int> class ValueLayout = Rows, bool kManyRows_ = true,
          bool kOptions_ = true>
struct Shape {
  using Number = Number_;  // of the cache
  static constexpr bool kEncoded = std::is_same_v<Number, E4m3> || std::is_same_v<Number, Int8>;
  using Element = std::conditional_t<kEncoded, Float16, Number>;  // of the products
  static constexpr int kNumberBytes = kEncoded ? 1 : 2;
  static constexpr int kKeyChannels = kKeys, kValueChannels = kValues;
  static constexpr int kRows = tile_rows(kKeys * kNumberBytes), kUnitRows = kRows / kGroupWarps;
  using Keys = KeyLayout<kRows, kKeys, kNumberBytes>;
  using Values = ValueLayout<kRows, kValues, kNumberBytes>;
  static constexpr int kKeyBytes = Keys::kBytes, kValueBytes = Values::kBytes;
  // A lane has the sums of four neighbouring channels in each 16.
  static constexpr bool kChannelsInFours = kEncoded && !Values::kAlongTokens;

  static constexpr bool kManyRows = kManyRows_;  // whether a request may have more than few
  // Whether a call may have a cap, ALiBi, or scales for each token.
  static constexpr bool kOptions = kOptions_, kTokenScales = kOptions && kEncoded;
  static constexpr bool kGroupProducts = kManyRows && !Values::kAlongTokens;
  static constexpr bool kWidens = kEncoded && kGroupProducts;
  static constexpr int kThreads = (kWarps + kWidens * kGroupWarps) * kWarpSize;
  static constexpr int kAttenderRegisters = kWidens ? 208 : kValues == 64 ? 216 : 224;
  static constexpr int kWidenerRegisters = kWidens ? 40 : 0;

  // The widest sums leave few registers, so some channels of the queries lie in shared memory.
  static constexpr bool kCrowded = kValues > 128;
  static constexpr int kParkedChannels = kWidens && kValues > 192 ? 192 : kCrowded ? 128 : 0;
  // A step of products that one warpgroup takes, and one that both take.
  static constexpr int kGroupTokens = kRows / 2;
  static constexpr int kSharedTokens = kKeys == 64 ? 128 : kWidens && kCrowded ? 32 : 64;
  // Whether registers hold the scores of one step beside all the weights of another.
  static constexpr bool kHoldsTwoSteps = kWidens || kValues < 256;

  // Whether the softmax is the bound of a prefill, and not the products.
  static constexpr bool kNarrow = kKeys == 64;

  // Whether tiles are so large that a call may have fewer on their way than there is room for.
  static constexpr bool kMayPace = kGroupProducts && !kEncoded && kKeys == 256;

  // Whether the queries of a shared piece can come as a tile does, in a stage ahead of its first.
  using StagedQueries = Rows<2 * kGroupRows, kKeys, 2>;
  static constexpr bool kStagesQueries =
      kGroupProducts && !kEncoded && 2 * kGroupRows * kKeys * 2 <= kKeyBytes + kValueBytes;

  // Each attender has shared memory of its own. Two widened steps overlap it, unless it has
  // queries.
  static constexpr int kOwnBytes = kWarpRows * std::max(kParkedChannels, 128) * 2;
  static constexpr int kWideBytes = kWidens ? 2 * kSharedTokens * (kKeys + kValues) * 2 : 0;
  static constexpr int kRoomBytes =
      kCrowded ? kAttenders * kOwnBytes + kWideBytes : std::max(kAttenders * kOwnBytes, kWideBytes);
  // Token scales need 2 KiB. Without them, widened keys of 192 have a sixth stage, which their
  // gather needs. Other shapes are no faster for one more.
  static constexpr int kKibibytes = !kEncoded || (kWidens && !kOptions && kKeys == 192) ? 224 : 222;
  static constexpr int kStages =
      std::min((kKibibytes * 1024 - kRoomBytes) / (kKeyBytes + kValueBytes), kMostStages);
  static_assert(kStages >= kCopiers, "or a copier could miss a whole phase of a stage");
};

// Which part a block takes. Blocks go to SMs as those come free, so the parts that read most could
// all land on neighbours, which share their bandwidth. A stride scatters them.
struct PartOrder {
  int stride;  // has no factor in common with the parts
  Divisor parts;

  FMLA_DEVICE int own_part() const {
    const uint32_t steps = blockIdx.x * stride;
    return steps - parts.quotient(steps) * parts.value;
  }
};

struct Arguments {
  Work work;
  PartOrder order;
  Memo memo;
  Deal deal;
  Scoring scoring;
  Source keys, values;
  bool boxes;    // whether the copy engine can take both keys and values
  bool gathers;  // whether a Gather can copy the tiles that it cannot
  bool streams;  // whether `stream` may take the tiles that all of a shared piece's rows see
  bool paces;    // whether the values of a piece that is not shared wait for the tile before
  int box_rows;
  bool prefetches;
  Timeline timeline;
  CUtensorMap key_map, value_map;

  FMLA_DEVICE bool follows_line() const { return !deal.pieces && !work.tiling.dealt_parts; }
  FMLA_DEVICE Opening& opening() const { return MemoContents::of(memo).openings[order.own_part()]; }
};

// What a copier says about its tile.
struct alignas(2) TileNote {
  bool plain;       // every score stands as it is
  bool impossible;  // a length or a page is out of range
};

// Entries that one side fills and the other drains, in order.
template <int kEntries>
struct Ring {
  Barrier filled[kEntries], drained[kEntries];

  class Cursor {
   public:
    FMLA_DEVICE explicit Cursor(uint32_t passed = 0)
        : count_(kCounts ? passed : passed % kEntries * 2 + passed / kEntries % 2) {}

    FMLA_DEVICE int entry() const { return kCounts ? count_ % kEntries : count_ >> 1; }
    FMLA_DEVICE int phase() const { return (kCounts ? count_ / kEntries : count_) & 1; }

    FMLA_DEVICE bool is_first() const
      requires(std::has_single_bit(uint32_t{kEntries}))
    {
      return count_ == 0;
    }

    FMLA_DEVICE void advance(int entries = 1) {
      count_ += kCounts ? entries : 2 * entries;
      if (!kCounts && count_ >= 2 * kEntries) count_ = (count_ - 2 * kEntries) ^ 1;
    }

    FMLA_DEVICE Cursor previous(int entries = 1) const {
      Cursor before = *this;
      before.advance(kCounts ? -entries : kEntries - entries), before.count_ ^= !kCounts;
      return before;
    }

   private:
    // Whether a plain count of entries will do. Otherwise it is twice the entry, plus the phase.
    static constexpr bool kCounts = std::has_single_bit(uint32_t{kEntries});
    std::conditional_t<kCounts, uint32_t, int> count_;
  };

  FMLA_DEVICE void init(int entry, int fillers, int draining_warps) {
    if (entry >= kEntries) return;
    filled[entry].init(fillers);
    drained[entry].init(draining_warps * kWarpArrivals);
  }

  FMLA_DEVICE void wait_for_room(Cursor at) const { drained[at.entry()].wait(at.phase() ^ 1); }
  FMLA_DEVICE void wait_for_contents(Cursor at) const { filled[at.entry()].wait(at.phase()); }

  FMLA_DEVICE bool has_contents(Cursor at) const {
    return filled[at.entry()].has_completed(at.phase());
  }

  FMLA_DEVICE void release(Cursor& at) {
    drained[at.entry()].arrive_for_warp();
    at.advance();
  }
};

using Steps = Ring<2>;  // of widened keys or values

// Whether both warpgroups of attenders take every step of a piece with many rows.
FMLA_DEVICE bool is_shared(const Piece& piece) { return piece.item.rows > kGroupRows; }

template <class Shape>
FMLA_DEVICE bool has_staged_queries(const Piece& piece) {
  return Shape::kStagesQueries && any_lane(is_shared(piece));
}

// The walker's pieces, for all the other warps. One with no tiles ends the part.
struct PieceQueue : Ring<kPostedPieces> {
  Piece pieces[kPostedPieces];
  bool shared_again[kPostedPieces];  // this piece is shared, and so was the one before
  Piece deferred;

  FMLA_DEVICE void init(int entry, int reading_warps) {
    Ring::init(entry, 1, reading_warps);
    if (entry < kPostedPieces) pieces[entry].item.rows = 0;
  }

  FMLA_DEVICE void post(Cursor& at, const Piece& piece) {
    wait_for_room(at);
    if (lane_id() == 0) {
      pieces[at.entry()] = piece;
      shared_again[at.entry()] = is_shared(piece) && is_shared(pieces[at.previous().entry()]);
    }
    filled[at.entry()].arrive_if(lane_id() == 0);
    at.advance();
  }

  // It waits for the previous kernel, and moves no cursor.
  FMLA_DEVICE void post_first(const Piece& piece) {
    if (lane_id() == 0) pieces[0] = piece, shared_again[0] = false;
    wait_for_previous_kernel();
    filled[0].arrive_if(lane_id() == 0);
  }

  // False at the end of the part.
  FMLA_DEVICE bool wait_for_piece(Cursor at) const {
    wait_for_contents(at);
    return any_lane(pieces[at.entry()].end_tile > 0);
  }
};

// Where attenders that have the same query rows pass on their sums, 8 rows at a time. A place has
// room for 128 channels, and more run on into the next. At other times each warp has its own.
template <class Shape>
struct Exchange {
  static constexpr int kPlacePairs = 128 / 8;

  float2 posted[Shape::kRoomBytes / sizeof(float2) / kWarpSize][kWarpSize];
  float4 statistics[kAttenders][8];  // of a row: max, sum and unit

  FMLA_DEVICE float2& pair(int place, int index) {
    return posted[place * kPlacePairs + index][lane_id()];
  }

  FMLA_DEVICE uint32_t own(int warp) const {
    return shared_address(posted) + warp * Shape::kOwnBytes;
  }
};

template <class Shape>
struct Memory {
  struct alignas(1024) Tile {
    std::byte keys[Shape::kKeyBytes], values[Shape::kValueBytes];
  };
  struct alignas(16) TokenScales {
    float keys[Shape::kTokenScales ? Shape::kRows : 1],
        values[Shape::kTokenScales ? Shape::kRows : 1];
  };
  using Stages = Ring<Shape::kStages>;

  Tile tiles[Shape::kStages];
  Exchange<Shape> exchange;
  TokenScales scales[Shape::kStages];
  TileNote notes[Shape::kStages];
  uint32_t present[Shape::kStages][Shape::kRows / 32];  // a bit a row. Absent values are zeros
  Stages stages;
  Barrier landed[Shape::kStages];  // the boxes of a tile that its copier must trim
  Barrier begun[kCopiers];         // each copier has asked for its first tile
  Steps wide_keys, wide_values;
  PieceQueue queue;
  Recorder<kGroupThreads> recorder;  // the first attender has rows in every piece
  Start start;

  using Stage = typename Stages::Cursor;

  FMLA_DEVICE uint32_t keys(Stage stage) const { return shared_address(&tiles[stage.entry()]); }
  FMLA_DEVICE uint32_t values(Stage stage) const { return keys(stage) + Shape::kKeyBytes; }
};

// The heads of an item have equal stretches of a tile's rows.
FMLA_DEVICE int token_at(const Piece& piece, int tile, uint32_t row) {
  return ((tile - (row >> piece.token_bits)) << piece.token_bits) + row;
}

FMLA_DEVICE bool lies_in(Span span, const Piece& piece, int tile) {
  return (tile << piece.token_bits >= span.begin) & ((tile + 1) << piece.token_bits <= span.end);
}

// Its steps of so many tokens. A shared piece leaves out a last one that no row sees.
template <class Shape, int kTokens>
FMLA_DEVICE int steps_of(const Piece& piece) {
  constexpr int kTileSteps = Shape::kRows / kTokens;
  static_assert(kTileSteps <= 2);
  const bool skips = kTileSteps > 1 && is_shared(piece) &&
                     token_at(piece, piece.end_tile - 1, 0) + kTokens >= piece.seen.end;
  return uniform((piece.end_tile - piece.begin_tile) * kTileSteps - skips);
}

}  // namespace fmla::paged
