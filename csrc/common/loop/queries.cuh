// Brings a block's queries into shared memory, and turns them into float16 to meet encoded keys.
#pragma once

#include "common/loop/block.cuh"

namespace fmla {

// A whole warpgroup holds one. Each lane finds a row of its warp's quarter.
template <class Loop>
class QueryRows {
 public:
  FMLA_DEVICE QueryRows(const Results& results, const Place& place, const Request& request) {
    const Row row = results.grid.row(place, request, first_row() + fresh_lane_id() % kWarpRows);
    live_ = lanes_where(row.live);
    nope_ =
        static_cast<const std::byte*>(results.q.nope.data) + row.offset(results.q.nope) * kBytes;
    rope_ =
        static_cast<const std::byte*>(results.q.rope.data) + row.offset(results.q.rope) * kBytes;
  }

  // `hint` is an L2Policy, or nothing.
  template <Half kHalf, class Target, class... Hint>
  FMLA_DEVICE void load(const Target& slab, Hint... hint) const {
    if (kGroupWarps * kWarpRows > Loop::kRows && first_row() >= Loop::kRows) return;
    const uint32_t lane = fresh_lane_id();
#pragma unroll 1
    for (int pass = 0; pass < kWarpRows; pass += kPassRows) {
      const uint32_t row = pass + lane / 8;
      const uint32_t target = slab.piece(first_row() + row, lane % 8);
      const bool live = live_ >> row & 1;
      copy<kHalfChunks>(target, pointer_from_lane(nope_, row),
                        kHalf * kValueWidth / 2 + lane % 8 * 8, live, hint...);
      if constexpr (kHalf == kUpper && kHasRope) {
        copy<1>(target + kRopeOffset, pointer_from_lane(rope_, row), lane % 8 * 8, live, hint...);
      }
    }
  }

  // FP8 queries that stay FP8, 128 channels to a chunk.
  FMLA_DEVICE void load_codes(const UpperSlab<Loop::kRows>& slab) const {
    const uint32_t lane = fresh_lane_id(), own = lane % 8 * 8;
#pragma unroll 1
    for (int pass = 0; pass < kWarpRows; pass += kPassRows) {
      const uint32_t row = pass + lane / 8;
      const std::byte *nope = pointer_from_lane(nope_, row), *rope = pointer_from_lane(rope_, row);
#pragma unroll
      for (int at = 0; at < 64 * Loop::kChunks; at += 64) {
        copy_async_8(slab.view(at / 128).piece(first_row() + row, (at % 128 + own) / 16) + own % 16,
                     (at < kValueWidth ? nope + at : rope) + own, live_ >> row & 1);
      }
    }
  }

  // Into L2, for queries that can only be loaded at the last moment.
  FMLA_DEVICE void prefetch() const {
    const uint32_t lane = fresh_lane_id();
    if (live_ >> lane & 1) {
#pragma unroll
      for (int chunk = 0; chunk < kValueChunks; chunk += kWarpSize / kWarpRows) {
        prefetch_line(nope_ + (chunk + lane / kWarpRows) * 64 * kBytes);
      }
      if (kHasRope) prefetch_line(rope_);
    }
  }

  // Only the copy engine's prefetch takes a policy.
  FMLA_DEVICE void prefetch_lower(L2Policy policy) const {
    const uint32_t lane = fresh_lane_id();
    if (lane < kWarpRows && (live_ >> lane & 1))
      prefetch_bytes(nope_, kHalfChunks * 64 * kBytes, policy);
    sync_warp();
  }

 private:
  static constexpr int kWarpRows = std::max(Loop::kRows / kGroupWarps, kPassRows);
  static constexpr int kBytes = Loop::kFp8Scores ? 1 : 2;  // of a channel
  static constexpr bool kHasRope = Loop::kChunks > kValueChunks;
  static FMLA_DEVICE int first_row() { return threadIdx.x / kWarpSize % kGroupWarps * kWarpRows; }

  // Copies 8 channels of each of kChunks chunks.
  template <int kChunks, class... Hint>
  FMLA_DEVICE void copy(uint32_t target, const std::byte* row, int channel, bool live,
                        Hint... hint) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      copy_async(target + chunk * kAtomBytes, row + 2 * channel + chunk * kChunkBytes, live,
                 hint...);
    }
  }

  uint32_t live_;
  const std::byte *nope_, *rope_;
};

// A whole warpgroup calls it, eight lanes to a row. A bfloat16 row gets a unit of its own, which
// makes the conversion exact down to 2^-32 of its largest number. Each row's scale becomes `scale`
// times its unit.
template <class Loop, int kRows, class Upper>
FMLA_DEVICE void widen_queries(Dtype dtype, float scale, const LowerSlab<kRows>& lower,
                               const Upper& upper, float (&row_scale)[kRows]) {
  constexpr int kWidened = Loop::kDirect ? Loop::Storage::kCodeChunks : Loop::kChunks;
#pragma unroll 1
  for (int pass = 0; pass < kRows; pass += kGroupThreads / 8) {
    const int row = pass + warp_id() % kGroupWarps * kPassRows + fresh_lane_id() / 8;
    const int piece = fresh_lane_id() % 8;
    const auto address = [&](int chunk) {
      return (chunk < kHalfChunks ? lower.piece(row, piece)
                                  : upper.piece(row, piece) - kRopeOffset) +
             chunk * kAtomBytes;
    };
    uint4 v[Loop::kChunks];
#pragma unroll
    for (int chunk = 0; chunk < Loop::kChunks; ++chunk) v[chunk] = load_shared(address(chunk));
    int unit = 0;
    if (dtype == Dtype::kBfloat16) {
      uint32_t largest = 0;
#pragma unroll
      for (const uint4& x : v) largest = largest_pair(largest, x);
      for (int mask = 1; mask < 8; mask *= 2) {
        largest = Bfloat16::larger(largest, from_lane_xor(largest, mask));
      }
      unit = unit_exponent(exponent_above_pair(largest));
#pragma unroll
      for (int chunk = 0; chunk < kWidened; ++chunk) {
        v[chunk] = to_float16(v[chunk], power_of_two(-unit));
      }
      if constexpr (kWidened < Loop::kChunks)
        v[kWidened] = each_word(
            v[kWidened], [&](uint32_t pair) { return scale_bfloat16(pair, power_of_two(-unit)); });
    } else if constexpr (kWidened < Loop::kChunks) {
      store_shared(address(Loop::kChunks), each_word(v[kWidened], rest_of_float16));
      v[kWidened] = each_word(v[kWidened], round_to_bfloat16);
    }
    sync_warp();
#pragma unroll
    for (int chunk = 0; chunk < Loop::kChunks; ++chunk) {
      if (Loop::kDirect && chunk < Loop::Storage::kCodeChunks) {
        // Of 16 channels, codes meet the even pairs first and then the odd ones.
        const uint32_t even = (address(chunk) ^ piece % 2 * 16) + piece % 2 * 8;
        store_shared(even, uint2{v[chunk].x, v[chunk].z});
        store_shared(even ^ 16, uint2{v[chunk].y, v[chunk].w});
      } else {
        store_shared(address(chunk), v[chunk]);
      }
    }
    if (piece == 0) row_scale[row] = scale * power_of_two(unit);
  }
}

}  // namespace fmla
