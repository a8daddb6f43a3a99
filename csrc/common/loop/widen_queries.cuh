// Turns a block's queries into float16, in place, to meet expanded keys.
#pragma once

#include "common/loop/storage.cuh"

namespace fmla {

// A whole warpgroup calls it, eight lanes to a row. A bfloat16 row gets a unit of its own, which
// makes the conversion exact down to 2^-32 of its largest number. FP8 queries were loaded into the
// first half of each 16-byte piece. Each row's scale becomes `scale` times its unit.
template <int kChunks, int kRows>
FMLA_DEVICE void widen_queries(Dtype dtype, float scale, const LowerSlab<kRows>& lower,
                               const UpperSlab<kRows>& upper, float (&row_scale)[kRows]) {
#pragma unroll 1
  for (int row = threadIdx.x % kGroupThreads / 8; row < kRows; row += kGroupThreads / 8) {
    const int piece = lane_id() % 8;
    const auto address = [&](int chunk) {
      return (chunk < kHalfChunks ? lower.piece(row, piece) : upper.piece(row, piece) - kRopeOffset) +
             chunk * kAtomBytes;
    };
    int unit = 0;
    if (dtype != Dtype::kFloat16) {
      uint4 v[kChunks];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) v[chunk] = load_shared(address(chunk));
      if (dtype == Dtype::kBfloat16) {
        uint32_t largest = 0;
#pragma unroll
        for (const uint4& x : v) largest = largest_pair(largest, x);
        for (int mask = 1; mask < 8; mask *= 2) {
          largest = Bfloat16::larger(largest, from_lane_xor(largest, mask));
        }
        unit = unit_exponent(exponent_above_pair(largest));
#pragma unroll
        for (uint4& x : v) x = to_float16(x, power_of_two(-unit));
      } else {
#pragma unroll
        for (uint4& x : v) x = widen_8<E4m3>(x.x, x.y);
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) store_shared(address(chunk), v[chunk]);
    }
    if (piece == 0) row_scale[row] = scale * power_of_two(unit);
  }
}

}  // namespace fmla
