// How a token is stored. Plain tokens go straight into the ring. Encoded ones are staged as they
// are and expanded to float16, which holds every 8-bit number exactly and, unlike bfloat16, a
// block-scaled one to 11 bits. Its short range is centred by a power of two, the tile's unit.
#pragma once

#include "common/loop/ring.cuh"

namespace fmla {

template <class Element_, int kChunks_>
struct Plain {
  using Element = Element_;
  static constexpr int kChunks = kChunks_;
  static constexpr bool kEncoded = false;

  template <int>
  struct Staging {};
};

// The longest format. It is also 16 mod 128, so eight tokens' pieces fall in different banks.
constexpr int kStagedTokenBytes = 656;

// A staged token is kCodeChunks x 64 codes and then, if it has block scales, a trailer that holds
// them and 64 bfloat16 channels.
template <int kChunks_, int kCodeChunks_>
struct Encoded {
  using Element = Float16;
  static constexpr int kChunks = kChunks_, kCodeChunks = kCodeChunks_, kCodeBytes = 64 * kCodeChunks;
  static constexpr bool kEncoded = true, kBlockScaled = kCodeChunks < kChunks;
  static constexpr bool kScalesApart = false;

  template <int kRows>
  struct alignas(16) Staging {
    std::byte tokens[kTileTokens][kStagedTokenBytes];
    int4 exponents[kLowerStages];  // of the largest number that each warp has
    float row_scale[kRows];        // from a product of float16 numbers to a score in base 2
    float value_scale;
  };
};

// e4m3, e5m2 or int8 with one scale outside the cache. Which, is a run-time value.
template <int kChunks>
struct Bytes : Encoded<kChunks, kChunks> {};

struct V32 : Encoded<9, 8> {
  static constexpr int kRopeAt = 528, kBytes = 656;

  static FMLA_DEVICE void read_scales(uint32_t token, float (&scales)[kCodeChunks]) {
    const uint4 v = load_shared(token + kCodeBytes);
    const uint32_t bits[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int chunk = 0; chunk < kCodeChunks; ++chunk) scales[chunk] = __uint_as_float(bits[chunk / 2]);
  }
};

// A page holds all its data rows, then all its rows of scales. Staged, the scales follow the data.
struct V4 : Encoded<8, 7> {
  static constexpr int kRopeAt = 448, kBytes = 576, kScaleBytes = 8;
  static constexpr bool kScalesApart = true;

  static FMLA_DEVICE void read_scales(uint32_t token, float (&scales)[kCodeChunks]) {
    const uint4 v = load_shared(token + kBytes);
#pragma unroll
    for (int chunk = 0; chunk < kCodeChunks; ++chunk) {
      scales[chunk] = __uint_as_float(((chunk < 4 ? v.x : v.y) >> chunk % 4 * 8 & 0xff) << 23);
    }
  }
};

// Every finite number is below 2 to this power.
FMLA_DEVICE int exponent_above(float x) { return (__float_as_int(x) >> 23 & 0xff) - 126; }

FMLA_DEVICE float power_of_two(int exponent) { return __int_as_float(max(exponent + 127, 0) << 23); }

// The exponent of the unit in which numbers below 2^exponent just fit float16.
FMLA_DEVICE int unit_exponent(int exponent) { return max(exponent - 16, -100); }

// Folds eight bfloat16 numbers into a pair of largest magnitudes.
FMLA_DEVICE uint32_t largest_pair(uint32_t pair, uint4 v) {
  return Bfloat16::larger(Bfloat16::larger(Bfloat16::larger(v.x, v.y), Bfloat16::larger(v.z, v.w)), pair);
}

FMLA_DEVICE int exponent_above_pair(uint32_t pair) {
  const float2 x = Bfloat16::unpack(pair);
  return max(exponent_above(x.x), exponent_above(x.y));
}

// Eight bfloat16 numbers, times a power of two, as float16.
FMLA_DEVICE uint4 to_float16(uint4 v, float factor) {
  const auto convert = [&](uint32_t pair) {
    const float2 x = Bfloat16::unpack(pair);
    return Float16::pack(x.x * factor, x.y * factor);
  };
  return {convert(v.x), convert(v.y), convert(v.z), convert(v.w)};
}

template <class Code>
FMLA_DEVICE uint4 widen_8(uint32_t first, uint32_t second) {
  const uint2 a = Code::widen(first), b = Code::widen(second);
  return {a.x, a.y, b.x, b.y};
}

}  // namespace fmla
