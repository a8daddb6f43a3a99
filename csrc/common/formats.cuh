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
    return reinterpret_cast<const float*>(token + kCodeBytes)[index];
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
    return __uint_as_float(static_cast<uint32_t>(token[kBytes + index]) << 23);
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

// Every finite scaled code of a token is below 2 to this power: e4m3 ends at 448.
template <class Storage>
FMLA_DEVICE int exponent_of_codes(const float* scales) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < Storage::kScales; ++i) largest = fmaxf(largest, fabsf(scales[i]));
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

FMLA_DEVICE uint4 to_float16(uint4 v, float factor) {
  return {to_float16(v.x, factor), to_float16(v.y, factor), to_float16(v.z, factor),
          to_float16(v.w, factor)};
}

}  // namespace fmla
