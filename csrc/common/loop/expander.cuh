// In the wide loop, each value warpgroup expands its half of a staged tile into the ring. They have
// the time, between their products: one warpgroup alone took twice as long as the tensor cores.
#pragma once

#include "common/loop/block.cuh"

namespace fmla {

// The product is rounded once. A rounded factor would move all 128 channels of a score alike.
template <class Storage>
FMLA_DEVICE uint4 times_factor(uint4 v, uint32_t factor) {
  const auto times = [&](uint32_t pair) {
    if constexpr (Storage::kScalesArePowersOfTwo) return Float16::product(pair, factor);
    return Float16::product_by_sum(pair, factor);
  };
  return {times(v.x), times(v.y), times(v.z), times(v.w)};
}

// The two lanes of a token take turns, 16 channels at a time.
template <class Code, class Loop>
FMLA_DEVICE void expand_half(BlockMemory<Loop>& memory, Half half, int stage) {
  using Storage = typename Loop::Storage;
  const uint32_t lane = fresh_lane_id(), side = lane / kWarpTokens;
  const uint32_t row = threadIdx.x / kWarpSize % kGroupWarps * kWarpTokens + lane % kWarpTokens;
  const uint32_t source = memory.staging.address(row) + half * kHalfChunks * 64 + side * 16;
  const uint32_t target = half == kUpper ? memory.upper[stage].piece(row, 2 * side)
                                         : memory.lower[stage].piece(row, 2 * side);

  // Reads run a turn ahead of their use, which is as far as the registers allow.
  constexpr int kMostChunks = std::max(kHalfChunks, Storage::kCodeChunks - kHalfChunks);
  uint4 next = load_shared(source);
  uint32_t factor;
#pragma unroll
  for (int turn = 0; turn < 2 * kMostChunks; ++turn) {
    const int chunk = turn / 2;
    if (chunk >= chunks_of(half, Storage::kCodeChunks)) break;
    if (Storage::kBlockScaled && turn % (2 * Storage::kScaleChunks) == 0) {
      factor = memory.factors[(half * kHalfChunks + chunk) / Storage::kScaleChunks][row];
    }
    const uint4 codes = next;
    if (turn + 1 < 2 * chunks_of(half, Storage::kCodeChunks)) {
      next = load_shared(source + (turn + 1) * 32);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint4 v = i ? widen_8<Code>(codes.z, codes.w) : widen_8<Code>(codes.x, codes.y);
      if constexpr (Storage::kBlockScaled) v = times_factor<Storage>(v, factor);
      store_shared((target ^ (turn % 2 * 4 + i) * 16) + chunk * kAtomBytes, v);
    }
  }
}

// Into the stage at `cursor`, which is the half's own. `tile` counts the block's tiles.
template <class Loop>
FMLA_DEVICE void expand_tile(BlockMemory<Loop>& memory, Format format, Half half,
                             Cursor<kLowerStages> cursor, uint32_t tile) {
  static_assert(Loop::kUpperStages == kLowerStages);
  auto& ring = memory.ring;
  ring.staged.wait(tile % 2);
  ring.drained[half][cursor.stage()].wait(cursor.phase() ^ 1);
  with_code<typename Loop::Storage>(
      format, [&]<class Code>(Code) { expand_half<Code>(memory, half, cursor.stage()); });
  ring.filled[half][cursor.stage()].arrive_for_warp(half == kLower ? 2 : 1);
  ring.expanded.arrive_for_warp();
}

}  // namespace fmla
