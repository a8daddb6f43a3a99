// A wave's queries, which stay in registers as the B operands of Q K^T.
#pragma once

#include "common/cdna/codes.cuh"
#include "common/cdna_loop/tile.cuh"
#include "common/formats.cuh"
#include "common/rows.cuh"

namespace fmla {

// kPieces pieces of a lane's row. To meet encoded keys they become float16.
template <int kPieces, bool kEncoded>
struct QueryPieces {
  uint4 pieces[kPieces];

  // Piece i has this quarter's share of the 32 channels from `start(i)`. Returns the unit that the
  // pieces count: a bfloat16 row gets one of its own, which makes the conversion exact.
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
    if (!kEncoded || dtype == Dtype::kFloat16) return 1;

    uint32_t largest = 0;
#pragma unroll
    for (const uint4& piece : pieces) largest = largest_pair(largest, piece);
    const int unit = unit_exponent(exponent_above_pair(over_quarters(largest, Bfloat16::larger)));
#pragma unroll
    for (uint4& piece : pieces) piece = to_float16(piece, power_of_two(-unit));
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
