// A warp's copies of 16 encoded tokens, as they are stored. Lanes t and t + 16 have found token t.
#pragma once

#include "common/loop/storage.cuh"

namespace fmla {

// Gathers bytes kBegin to kEnd of a warp's 16 tokens, eight lanes to a token, into staged rows.
template <class Storage, int kBegin, int kEnd>
FMLA_DEVICE void gather_bytes(uint32_t first_row, const Token& token, uint32_t present) {
  const uint32_t lane = fresh_lane_id(), own = lane % 8 * 16;
#pragma unroll
  for (int pass = 0; pass < kWarpTokens; pass += kPassRows) {
    const uint32_t row = pass + lane / 8, target = first_row + row * kStagedTokenBytes + own;
    const std::byte* const source = pointer_from_lane(token.address, row) + own;
    const bool live = present >> row & 1;
    // Pages of an odd number of 584-byte tokens, if they are not padded.
    const bool unaligned = Storage::kScalesApart && reinterpret_cast<uintptr_t>(source) % 16;
#pragma unroll
    for (int at = kBegin; at < kEnd; at += 128) {
      if (at + 128 > kEnd && at + own >= kEnd) continue;
      if (unaligned) {
        copy_async_8(target + at, source + at, live);
        copy_async_8(target + at + 8, source + at + 8, live);
      } else {
        copy_async(target + at, source + at, live);
      }
    }
  }
}

// Where a page keeps its scales apart, puts each token's behind its data.
template <class Storage>
FMLA_DEVICE void gather_scales(uint32_t first_row, const Token& token) {
  if constexpr (Storage::kScalesApart) {
    const int64_t beyond = Storage::scales_beyond(token.offset, token.page_size);
    if (const uint32_t lane = fresh_lane_id(); lane < kWarpTokens) {
      copy_async_8(first_row + lane * kStagedTokenBytes + Storage::kBytes, token.address + beyond,
                   token.present);
    }
  }
}

// Copies the first kBytes of each. Returns how many bytes the copy engine will deliver.
template <class Storage, int kBytes>
FMLA_DEVICE int stage_tokens(uint32_t rows, const Token& token, uint32_t present,
                             const Barrier& landed, L2Policy policy) {
  if (present != kAllLanes || any_lane(reinterpret_cast<uintptr_t>(token.address) % 16)) {
    gather_bytes<Storage, 0, kBytes>(rows, token, present);
    return 0;
  }
  // The lanes take turns: shuffling their addresses to one would queue behind shared memory.
  if (const uint32_t row = fresh_lane_id(); row < kWarpTokens)
    copy_bulk(rows + row * kStagedTokenBytes, token.address, kBytes, landed, policy);
  sync_warp();
  return kWarpTokens * kBytes;
}

}  // namespace fmla
