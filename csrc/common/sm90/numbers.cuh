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
  static FMLA_DEVICE float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  // The larger magnitude in each half, under either sign.
  static FMLA_DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

struct Float16 {
  static FMLA_DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static FMLA_DEVICE float2 unpack(uint32_t pair) {
    float2 v;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(v.x), "=f"(v.y)
        : "r"(pair));
    return v;
  }
  // Both of `a` times the sum of the two halves of `terms`, the larger of which is the low one.
  static FMLA_DEVICE uint32_t product_by_sum(uint32_t a, uint32_t terms) {
    asm("{ .reg .b16 large, small; .reg .b32 both, rest; mov.b32 {large, small}, %1;"
        "  mov.b32 both, {small, small}; mul.rn.f16x2 rest, %0, both;"
        "  mov.b32 both, {large, large}; fma.rn.f16x2 %0, %0, both, rest; }"
        : "+r"(a)
        : "r"(terms));
    return a;
  }
  static FMLA_DEVICE uint32_t product(uint32_t a, uint32_t b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

// Bytes 0, 2, 1, 3.
FMLA_DEVICE uint32_t transpose_bytes(uint32_t x) { return __byte_perm(x, 0, 0x3120); }

// Each 8-bit format widens four codes to float16, which holds all their values exactly.
struct E4m3 {
  static FMLA_DEVICE uint2 widen(uint32_t codes) {
    uint2 v;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(v.x), "=r"(v.y)
        : "r"(codes));
    return v;
  }
};

struct E5m2 {
  static FMLA_DEVICE uint2 widen(uint32_t codes) {
    return {__byte_perm(codes, 0, 0x1404), __byte_perm(codes, 0, 0x3424)};
  }
};

struct Int8 {
  // The float16 with the bits 0x6400 + n is 1024 + n.
  static FMLA_DEVICE uint2 widen(uint32_t codes) {
    const uint32_t biased = codes ^ 0x80808080;
    uint2 v{__byte_perm(biased, 0x64, 0x4140), __byte_perm(biased, 0x64, 0x4342)};
    asm("sub.rn.f16x2 %0, %0, %2; sub.rn.f16x2 %1, %1, %2;"
        : "+r"(v.x), "+r"(v.y)
        : "r"(0x64806480));
    return v;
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
