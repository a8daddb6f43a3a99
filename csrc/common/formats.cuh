// How a token is stored. Plain tokens are multiplied as they are. Encoded ones are
// widened to float16, which holds every 8-bit number exactly and, unlike bfloat16, a
// block-scaled one to 11 bits. Its short range is centred by a power of two, the tile's unit.
#pragma once

#include "common/arch.cuh"

namespace fmla {

template <class Element_, int kChunks_>
struct Plain {
  using Element = Element_;
  static constexpr int kChunks = kChunks_, kBytes = 128 * kChunks;
  static constexpr bool kEncoded = false;
};

// An encoded token is kCodeChunks x 64 codes and then, if it has block scales, a trailer that holds
// them and 64 bfloat16 channels.
template <int kChunks_, int kCodeChunks_, int kScales_>
struct Encoded {
  using Element = Float16;
  static constexpr int kChunks = kChunks_, kCodeChunks = kCodeChunks_,
                       kCodeBytes = 64 * kCodeChunks;
  static constexpr int kScales = kScales_, kScaleChunks = kScales ? kCodeChunks / kScales : 1;
  static constexpr bool kEncoded = true, kBlockScaled = kScales > 0;
  static constexpr bool kScalesApart = false, kScalesArePowersOfTwo = false;
};

// e4m3, e5m2 or int8 with one scale outside the cache. Which, is a run-time value.
template <int kChunks>
struct Bytes : Encoded<kChunks, kChunks, 0> {
  static constexpr int kBytes = 64 * kChunks;
};

struct V32 : Encoded<9, 8, 4> {
  static constexpr int kScalesAt = 512, kRopeAt = 528, kBytes = 656;

  static FMLA_DEVICE float scale(const std::byte* token, int index) {
    return reinterpret_cast<const float*>(token + kScalesAt)[index];
  }

  static FMLA_DEVICE void read_half_of_scales(const std::byte* token, int half,
                                              float (&scales)[2]) {
    const float2 v = reinterpret_cast<const float2*>(token + kScalesAt)[half];
    scales[0] = v.x, scales[1] = v.y;
  }

  template <class SharedAddress>
  static FMLA_DEVICE void read_scales(SharedAddress token, float* scales) {
    unpack_scales(load_shared(token + kScalesAt), scales);
  }

  static FMLA_DEVICE void unpack_scales(uint4 v, float* scales) {
    const uint32_t bits[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < kScales; ++i) scales[i] = __uint_as_float(bits[i]);
  }
};

// A page holds all its data rows, then all its rows of scales. Staged, the scales follow the data.
struct V4 : Encoded<8, 7, 7> {
  static constexpr int kRopeAt = 448, kScalesAt = 576, kBytes = 576, kScaleBytes = 8;
  static constexpr bool kScalesApart = true, kScalesArePowersOfTwo = true;

  // From a token's data to its scales.
  static FMLA_DEVICE int64_t scales_beyond(int offset, int page_size) {
    return int64_t{page_size - offset} * kBytes + int64_t{offset} * kScaleBytes;
  }

  static FMLA_DEVICE float scale(const std::byte* token, int index) {
    return __uint_as_float(static_cast<uint32_t>(token[kScalesAt + index]) << 23);
  }

  // The eighth is padding, and reads as 0.
  static FMLA_DEVICE void read_half_of_scales(const std::byte* token, int half,
                                              float (&scales)[4]) {
    const uint32_t bytes =
        reinterpret_cast<const uint32_t*>(token + kScalesAt)[half] & ~0u >> 8 * half;
#pragma unroll
    for (int i = 0; i < 4; ++i) scales[i] = __uint_as_float((bytes >> i * 8 & 0xff) << 23);
  }

  template <class SharedAddress>
  static FMLA_DEVICE void read_scales(SharedAddress token, float* scales) {
    unpack_scales(load_shared(token + kScalesAt), scales);
  }

  static FMLA_DEVICE void unpack_scales(uint4 v, float* scales) {
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      scales[i] = __uint_as_float(((i < 4 ? v.x : v.y) >> i % 4 * 8 & 0xff) << 23);
    }
  }
};

// Every finite number is below 2 to this power.
FMLA_DEVICE int exponent_above(float x) { return (__float_as_int(x) >> 23 & 0xff) - 126; }

FMLA_DEVICE float power_of_two(int exponent) {
  return __int_as_float(max(exponent + 127, 0) << 23);
}

// The exponent of the unit in which numbers below 2^exponent just fit float16.
FMLA_DEVICE int unit_exponent(int exponent) { return max(exponent - 16, -100); }

// Every finite code times one of these scales is below 2 to this power: e4m3 ends at 448.
template <int kCount>
FMLA_DEVICE int exponent_of_codes(const float (&scales)[kCount]) {
  float largest = 0;
#pragma unroll
  for (const float scale : scales) largest = fmaxf(largest, fabsf(scale));
  return exponent_above(largest) + 9;
}

FMLA_DEVICE int largest_of(int4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }

// Folds eight bfloat16 numbers into a pair of largest magnitudes.
FMLA_DEVICE uint32_t largest_pair(uint32_t pair, uint4 v) {
  return Bfloat16::larger(Bfloat16::larger(Bfloat16::larger(v.x, v.y), Bfloat16::larger(v.z, v.w)),
                          pair);
}

FMLA_DEVICE int exponent_above_pair(uint32_t pair) {
  const float2 x = Bfloat16::unpack(pair);
  return max(exponent_above(x.x), exponent_above(x.y));
}

// Bfloat16 numbers, times a power of two, as float16.
FMLA_DEVICE uint32_t to_float16(uint32_t pair, float factor) {
  const float2 x = Bfloat16::unpack(pair);
  return Float16::pack(x.x * factor, x.y * factor);
}

template <class Change>
FMLA_DEVICE uint4 each_word(uint4 v, Change change) {
  return {change(v.x), change(v.y), change(v.z), change(v.w)};
}

FMLA_DEVICE uint4 to_float16(uint4 v, float factor) {
  return each_word(v, [&](uint32_t pair) { return to_float16(pair, factor); });
}

FMLA_DEVICE uint32_t scale_bfloat16(uint32_t pair, float power) {
  const float2 x = Bfloat16::unpack(pair);
  return Bfloat16::pack(x.x * power, x.y * power);
}

// What rounding two numbers to bfloat16 leaves out, as bfloat16. Of float16 ones, that is exact.
FMLA_DEVICE uint32_t rest_beyond_bfloat16(float low, float high) {
  const float2 rounded = Bfloat16::unpack(Bfloat16::pack(low, high));
  return Bfloat16::pack(low - rounded.x, high - rounded.y);
}

// Float16 numbers meet bfloat16 ones as the sum of these two.
FMLA_DEVICE uint32_t round_to_bfloat16(uint32_t pair) {
  const float2 x = Float16::unpack(pair);
  return Bfloat16::pack(x.x, x.y);
}

FMLA_DEVICE uint32_t rest_of_float16(uint32_t pair) {
  const float2 x = Float16::unpack(pair);
  return rest_beyond_bfloat16(x.x, x.y);
}

}  // namespace fmla
