// Matrix products of one warp: D[16, 8] += A[16, 16] B[16, 8], in float32.
//
// Lane 4 * g + t holds, as d[2 * h + e], the element in row 8 * h + g and column 2 * t + e: as in
// a warpgroup's product. `b` has rows 2 * t, 2 * t + 1 and the two 8 below, of column g.
#pragma once

#include <type_traits>

#include "common/sm90/numbers.cuh"

namespace fmla {

#define FMLA_MMA(types)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

template <class Element>
FMLA_DEVICE void multiply_in_warp(float* d, uint4 a, uint2 b) {
  if constexpr (std::is_same_v<Element, Bfloat16>) {
    FMLA_MMA("bf16.bf16");
  } else {
    FMLA_MMA("f16.f16");
  }
}

#undef FMLA_MMA

}  // namespace fmla
