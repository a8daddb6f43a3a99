// A wave's queries, which stay in registers as the B operands of Q K^T.
#pragma once

#include "common/cdna/codes.cuh"
#include "common/cdna_loop/tile.cuh"
#include "common/formats.cuh"
#include "common/rows.cuh"

namespace fmla {

// kPieces pieces of a lane's row. To meet encoded keys they become float16.
template <class Element, int kPieces, bool kEncoded>
struct QueryPieces {
  uint4 pieces[kPieces];

  // Piece i has this quarter's share of the 32 channels from `start(i)`. Returns the unit that the
  // pieces count.
  template <class Start>
  FMLA_DEVICE float load(Dtype dtype, Start start) {
    if (kEncoded && dtype >= Dtype::kE4m3) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const uint2 codes = load_global<uint2>(start(i, 1) + quarter_id() * sizeof(uint2));
        pieces[i] = dtype == Dtype::kE4m3 ? widen_8<E4m3>(codes) : widen_8<E4m3Fnuz>(codes);
      }
      return 1;
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces[i] = load_global<uint4>(start(i, 2) + quarter_id() * sizeof(uint4));
    }
    if (kEncoded && dtype == Dtype::kBfloat16) return fill_float16<Bfloat16>();
    return std::is_same_v<Element, Float16> ? fill_float16<Float16>() : 1;
  }

 private:
  // Moves the row to the top of float16's range. That makes bfloat16 numbers exact there, and
  // subnormal ones, which gfx90a's products would drop, normal.
  template <class From>
  FMLA_DEVICE float fill_float16() {
    uint32_t largest = 0;  // the bits of either format are in the order of its magnitudes
#pragma unroll
    for (const uint4& piece : pieces) largest = largest_pair(largest, piece);
    const float2 top = From::unpack(over_quarters(largest, Bfloat16::larger));
    const int unit = unit_exponent(max(exponent_above(top.x), exponent_above(top.y)));
    const auto moved = [&](uint32_t pair) {
      const float2 x = From::unpack(pair);
      return Float16::pack(x.x * power_of_two(-unit), x.y * power_of_two(-unit));
    };
#pragma unroll
    for (uint4& v : pieces) v = {moved(v.x), moved(v.y), moved(v.z), moved(v.w)};
    return power_of_two(unit);
  }
};

// Where a channel of a query row lies. Padding rows repeat the call's first.
FMLA_DEVICE const std::byte* query_at(const RowTensor<const void>& q, const Row& row, int channel,
                                      int channel_bytes) {
  const Row read{row.live * row.batch, row.live * row.query, row.live * row.head};
  const int64_t offset = read.offset(q) + channel;
  return static_cast<const std::byte*>(q.data) + offset * channel_bytes;
}

}  // namespace fmla
