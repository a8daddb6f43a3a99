// Each 8-bit format widens four codes to float16, which holds all their values exactly.
#pragma once

#include "common/cdna/numbers.cuh"
#include "params.h"

namespace fmla {

using ShortPair = Packed<uint16_t, 2>;

// The high byte of a float16.
struct E5m2 {
  static FMLA_DEVICE uint2 widen(uint32_t codes) {
    return {pick_bytes<0x010c000c>(codes), pick_bytes<0x030c020c>(codes)};
  }
};

// Takes two codes of four exponent bits, in the high bytes. Float16's bias is 15, so the results
// are too small by a power of two; and NaN codes come out as numbers.
FMLA_DEVICE HalfPair with_longer_exponents(uint32_t pair) {
  return bits_as<HalfPair>(bits_as<uint32_t>(bits_as<Packed<int16_t, 2>>(pair) >> 1) & 0xbf80bf80);
}

struct E4m3 {
  static FMLA_DEVICE uint2 widen(uint32_t codes) {
#ifdef __gfx950__
    return {bits_as<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(codes, 1, false)),
            bits_as<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(codes, 1, true))};
#else
    // The NaN code gives 1.875 and the largest number 1.75, so only the first overflows.
    const auto widened = [](uint32_t pair) {
      const HalfPair x = with_longer_exponents(pair);
      return bits_as<uint32_t>(__builtin_elementwise_fma(x * 36000.f16, HalfPair{}, x * 256.f16));
    };
    const uint2 pairs = E5m2::widen(codes);
    return {widened(pairs.x), widened(pairs.y)};
#endif
  }
};

struct E4m3Fnuz {
  static FMLA_DEVICE uint2 widen(uint32_t codes) {
#ifdef __gfx942__
    const auto narrowed = [](Packed<float, 2> x) {
      return bits_as<uint32_t>(__builtin_amdgcn_cvt_pkrtz(x.x, x.y));
    };
    return {narrowed(__builtin_amdgcn_cvt_pk_f32_fp8(codes, false)),
            narrowed(__builtin_amdgcn_cvt_pk_f32_fp8(codes, true))};
#else
    // The NaN code is what would be -0.
    const auto widened = [](uint32_t pair) {
      const ShortPair is_nan =
          __builtin_elementwise_sub_sat(ShortPair{1, 1}, bits_as<ShortPair>(pair ^ 0x80008000));
      const ShortPair number = bits_as<ShortPair>(with_longer_exponents(pair) * 128.f16);
      return bits_as<uint32_t>(is_nan * uint16_t{0x7e00} + number);
    };
    const uint2 pairs = E5m2::widen(codes);
    return {widened(pairs.x), widened(pairs.y)};
#endif
  }
};

struct Int8 {
  // The float16 with the bits 0x6400 + n is 1024 + n.
  static FMLA_DEVICE uint2 widen(uint32_t codes) {
    const auto centred = [](uint32_t x) {
      return bits_as<uint32_t>(bits_as<HalfPair>(x) - 1152.f16);
    };
    const uint32_t biased = codes ^ 0x80808080;
    return {centred(pick_bytes<0x04010400>(biased, 0x64)),
            centred(pick_bytes<0x04030402>(biased, 0x64))};
  }
};

template <class Code>
FMLA_DEVICE uint4 widen_8(uint2 codes) {
  const uint2 a = Code::widen(codes.x), b = Code::widen(codes.y);
  return {a.x, a.y, b.x, b.y};
}

// Calls `body` with a value of the type that widens the codes of a packed or an 8-bit cache.
template <bool kPacked, class Body>
FMLA_DEVICE void with_code(Format format, Body body) {
  if (format >= Format::kE4m3Fnuz) {
    body(E4m3Fnuz{});
  } else if (kPacked || format == Format::kE4m3) {
    body(E4m3{});
  } else if (format == Format::kE5m2) {
    body(E5m2{});
  } else {
    body(Int8{});
  }
}

}  // namespace fmla
