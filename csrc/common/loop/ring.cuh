// The ring of tiles in shared memory through which the warpgroups of a block pass their work.
#pragma once

#include "common/sm90/shared.cuh"
#include "common/sm90/wgmma.cuh"
#include "common/source.cuh"

namespace fmla {

// A tile travels in two halves, each through stages of its own and each to its own value
// warpgroup: channels 0 to 255, and the rest with RoPE.
enum Half { kLower, kUpper };
constexpr int kLowerStages = 2;
constexpr int kValueWarps = 2 * kGroupWarps;

FMLA_DEVICE void sync_score_group() { sync_threads<1, kGroupThreads>(); }
FMLA_DEVICE void sync_load_group() { sync_threads<3, kGroupThreads>(); }
FMLA_DEVICE bool any_loader(bool condition) { return any_thread<3, kGroupThreads>(condition); }

// A loader warp looks after 16 tokens of every tile. To copy, 8 lanes take 128 bytes of a row.
constexpr int kWarpTokens = kTileTokens / kGroupWarps;
constexpr int kPassRows = kWarpSize / 8;

constexpr int kChunkBytes = 128;  // 64 channels
constexpr int kAtomBytes = 8 * kChunkBytes;
constexpr int kValueChunks = kValueWidth / 64;
constexpr int kHalfChunks = kValueChunks / 2;
constexpr int kStepBytes = 32;  // one product sums over 16 channels
constexpr int kChunkSteps = kChunkBytes / kStepBytes;

constexpr int chunks_of(Half half, int key_chunks) {
  return half == kUpper ? key_chunks - kHalfChunks : kHalfChunks;
}

using AlongChannels = Operand<Major::kInner>;
using AlongTokens = Operand<Major::kOuter>;

// Where 16-byte piece `piece` of a row's first chunk lies in a slab.
template <int kGroupBytes>
FMLA_DEVICE uint32_t piece_offset(uint32_t row, uint32_t piece) {
  return row / 8 * kGroupBytes + row % 8 * kChunkBytes + (piece ^ row % 8) * 16;
}

// One chunk of a slab, or all from that chunk on.
template <int kGroupBytes>
struct SlabView {
  uint32_t address;

  FMLA_DEVICE uint32_t piece(uint32_t row, uint32_t piece) const {
    return address + piece_offset<kGroupBytes>(row, piece);
  }
  FMLA_DEVICE auto along_channels() const { return AlongChannels::at(address, kGroupBytes); }
};

// Rows of 16-bit channels, as [row / 8][chunk][row % 8][128 bytes] in the 128-byte swizzle.
// Eight tokens are then one contiguous box for the copy engine.
template <int kRows, int kChunks>
struct alignas(kAtomBytes) Slab {
  static constexpr int kGroupBytes = kChunks * kAtomBytes;
  std::byte bytes[kRows / 8 * kGroupBytes];

  FMLA_DEVICE uint32_t address() const { return shared_address(bytes); }
  FMLA_DEVICE auto view(int chunk = 0) const {
    return SlabView<kGroupBytes>{address() + chunk * kAtomBytes};
  }
  FMLA_DEVICE uint32_t piece(int row, int piece) const { return view().piece(row, piece); }
  FMLA_DEVICE auto along_channels() const { return view().along_channels(); }
  FMLA_DEVICE auto along_tokens() const { return AlongTokens::at(address(), kGroupBytes); }
};

template <int kRows>
using LowerSlab = Slab<kRows, kHalfChunks>;
template <int kRows>
using UpperSlab = Slab<kRows, kHalfChunks + 1>;
constexpr int kUpperGroupBytes = UpperSlab<8>::kGroupBytes;
constexpr int kRopeOffset = kHalfChunks * kAtomBytes;

template <int kUpperStages>
struct SlabStages {
  LowerSlab<kTileTokens> lower[kLowerStages];
  UpperSlab<kTileTokens> upper[kUpperStages];

  // Once a tile's scores are known its RoPE chunk is free, and holds P[query row][64 tokens].
  FMLA_DEVICE auto weights(int stage) const { return upper[stage].view(kHalfChunks); }
};

// The offset of the 16 channels that product number `step` sums over.
constexpr int step_offset(int step) {
  return step / kChunkSteps * kAtomBytes + step % kChunkSteps * kStepBytes;
}

// What the loader says about a tile. The other warpgroups know nothing else of the cache.
struct alignas(16) TileNote {
  union {
    uint16_t present_in_warp[kGroupWarps];
    uint64_t present;  // bit t: token t exists. Absent tokens are zeros in the tile
  };
  union {
    bool impossible_in_warp[kGroupWarps];
    uint32_t impossible;  // a length or page is out of range, so the request's result is NaN
  };
  int visible;              // query i of the request sees the first visible + i tokens
  Destination destination;  // only of the last tile
  bool last;                // of this block's tiles of the request
  // Of an expanded tile: the power of two that its numbers count, and the last tile's over it.
  float unit, unit_change;
};

// Counts the uses of a ring of up to 4 stages. A ring of 3 skips a count, so that nothing divides.
template <int kStages>
struct Cursor {
  static constexpr uint32_t kLap = kStages > 2 ? 4 : 2;
  uint32_t count = 0;

  FMLA_DEVICE int stage() const { return count % kLap; }
  FMLA_DEVICE int phase() const { return count / kLap % 2; }
  FMLA_DEVICE void advance() { count += stage() == kStages - 1 ? kLap - kStages + 1 : 1; }
  FMLA_DEVICE Cursor previous() const { return {count - (stage() == 0 ? kLap - kStages + 1 : 1)}; }
};

// Notes are indexed by the lower cursor's count, and written before their tile has a stage.
constexpr int kNotes = 8;

constexpr int kGroupArrivals = kGroupWarps * kWarpArrivals;
constexpr int kCopyArrivals = kGroupThreads + kGroupWarps;

// Arrives once each thread's copies have landed, and the warp's bytes from the copy engine.
FMLA_DEVICE void announce(Barrier& landed, int engine_bytes) {
  landed.arrive_after_copies();
  sync_warp();
  if (elect_lane()) landed.arrive_expecting(engine_bytes);
}

// Holds back the copies of the tile at `next` until the tile before has landed, or unless
// `patient` the one before that. One or two tiles in flight keep the memory busy. With more, a
// block's last tiles land together, and then all wait for their products.
template <int kStages>
FMLA_DEVICE void pace(const Barrier* filled, Cursor<kStages> next, bool patient) {
  const Cursor<kStages> earlier = patient ? next.previous() : next.previous().previous();
  if (next.count > !patient) filled[earlier.stage()].wait(earlier.phase());
}

// Indexed by the upper stage, except that `filled` and `drained` go by each half's own.
template <int kStages, int kRows>
struct RingState {
  TileNote notes[kNotes];
  float decay[kStages][kRows];       // the factor on a row's output before this tile is added
  float normaliser[kStages][kRows];  // the factor after it, if it is the last
  float row_scale[kRows];  // over encoded tokens: from sums of float16 products to scores in base 2
  float value_scale;       // and the cache's scale
  Barrier filled[2][kStages];   // the half is in, and so is the tile's note
  Barrier weighted[kStages];    // P and the decays are in
  Barrier normalised[kStages];  // and the normalisers; these go by the segment
  Barrier turn[2][kStages];     // the tensor cores are free for this half's values
  Barrier drained[2][kStages];  // the stage may be filled again
  Barrier queries_filled;       // where they do not come with a tile
  Barrier staged, expanded;     // a tile's codes and factors are in; its codes have been read
  Barrier queries_used;         // a request's last scores are known

  FMLA_DEVICE TileNote& note(uint32_t tile_count) { return notes[tile_count % kNotes]; }

  FMLA_DEVICE void init(int stage, int fillers) {
    for (const Half half : {kLower, kUpper}) filled[half][stage].init(fillers);
    weighted[stage].init(kGroupArrivals), normalised[stage].init(kGroupArrivals);
    for (const Half half : {kLower, kUpper}) turn[half][stage].init(kGroupWarps);
    drained[kLower][stage].init(kGroupArrivals);
    drained[kUpper][stage].init(kValueWarps * kWarpArrivals);  // both halves read P
    if (stage == 0) queries_filled.init(kGroupThreads), queries_used.init(kGroupArrivals);
    if (stage == 1) staged.init(kCopyArrivals + kGroupArrivals), expanded.init(2 * kGroupArrivals);
  }
};

}  // namespace fmla
