// Number formats and special functions.
#pragma once

#include "common/cdna/language.cuh"

namespace fmla {

template <class T, int kSize>
using Packed = T __attribute__((ext_vector_type(kSize)));
using HalfPair = Packed<_Float16, 2>;

// Each byte of kPicks chooses a byte of the result: 0 to 3 from `low`, 4 to 7 from `high`, 12 zero.
template <uint32_t kPicks>
FMLA_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high = 0) {
  return __builtin_amdgcn_perm(high, low, kPicks);
}

FMLA_DEVICE uint32_t low_halves(uint32_t a, uint32_t b) { return pick_bytes<0x05040100>(a, b); }
FMLA_DEVICE uint32_t high_halves(uint32_t a, uint32_t b) { return pick_bytes<0x07060302>(a, b); }

// Each 16-bit format rounds two floats to nearest even, the first into the low half.
struct Bfloat16 {
  static FMLA_DEVICE uint32_t pack(float low, float high) {
#ifdef __gfx950__
    return bits_as<uint32_t>(
        __builtin_convertvector(Packed<float, 2>{low, high}, Packed<__bf16, 2>));
#else
    // By hand, since older compilers truncate.
    const auto rounded = [](float x) {
      const uint32_t bits = __float_as_uint(x);
      return x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fff0000;
    };
    return high_halves(rounded(low), rounded(high));
#endif
  }
  static FMLA_DEVICE float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  // The larger magnitude in each half.
  static FMLA_DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    const auto magnitudes = [](uint32_t x) { return bits_as<Packed<uint16_t, 2>>(x & 0x7fff7fff); };
    return bits_as<uint32_t>(__builtin_elementwise_max(magnitudes(a), magnitudes(b)));
  }
};

struct Float16 {
  static FMLA_DEVICE uint32_t pack(float low, float high) {
    return bits_as<uint32_t>(HalfPair{static_cast<_Float16>(low), static_cast<_Float16>(high)});
  }
  static FMLA_DEVICE float2 unpack(uint32_t pair) {
    const HalfPair x = bits_as<HalfPair>(pair);
    return {x.x, x.y};
  }
};

template <class Element>
FMLA_DEVICE uint4 pack_8(const float* x) {
  return {Element::pack(x[0], x[1]), Element::pack(x[2], x[3]), Element::pack(x[4], x[5]),
          Element::pack(x[6], x[7])};
}

FMLA_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FMLA_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
FMLA_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// A product that is rounded here, and never fused into a later sum.
FMLA_DEVICE float rounded_product(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}

}  // namespace fmla
