// Number formats and special functions.
#pragma once

#include "common/sm90/warp.cuh"

namespace fmla {

// Each 16-bit format rounds two floats to nearest even, the first into the low half.
struct Bfloat16 {
  static FMLA_DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct Float16 {
  static FMLA_DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

template <class Element>
FMLA_DEVICE uint4 pack_8(const float* x) {
  return {Element::pack(x[0], x[1]), Element::pack(x[2], x[3]), Element::pack(x[4], x[5]),
          Element::pack(x[6], x[7])};
}

FMLA_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FMLA_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FMLA_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A product that is rounded here, and never fused into a later sum.
FMLA_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

}  // namespace fmla
