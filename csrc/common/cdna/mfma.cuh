// The matrix product of a wave, and the loads that feed it.
#pragma once

#include <cstddef>
#include <type_traits>

#include "common/cdna/numbers.cuh"
#include "common/cdna/warp.cuh"

namespace fmla {

// Lane 16 * quarter + line holds 8 of the 32 inner terms of A's row `line`, and the same 8 of B's
// column `line`. Of the result it holds rows 4 * quarter to 4 * quarter + 3 of column `line`.
constexpr int kLines = 16, kInnerTerms = 32;
using Sums = Packed<float, 4>;

FMLA_DEVICE int line_id() { return lane_id() % kLines; }
FMLA_DEVICE int quarter_id() { return lane_id() / kLines; }

// Combines the values of the four lanes of a line.
template <class T, class Combine>
FMLA_DEVICE T over_quarters(T value, Combine combine) {
  return over_lanes<kLines>(value, combine);
}

// Adds A B to `sums`. On gfx90a, subnormal inputs count as zero.
template <class Element>
FMLA_DEVICE void multiply(Sums& sums, uint4 a, uint4 b) {
  constexpr bool kHalf = std::is_same_v<Element, Float16>;
#ifdef __gfx950__
  using Terms = Packed<std::conditional_t<kHalf, _Float16, __bf16>, 8>;
  const Terms x = bits_as<Terms>(a), y = bits_as<Terms>(b);
  if constexpr (kHalf) {
    sums = __builtin_amdgcn_mfma_f32_16x16x32_f16(x, y, sums, 0, 0, 0);
  } else {
    sums = __builtin_amdgcn_mfma_f32_16x16x32_bf16(x, y, sums, 0, 0, 0);
  }
#else
  using Terms = Packed<std::conditional_t<kHalf, _Float16, int16_t>, 4>;
  const auto add = [&](uint2 first, uint2 second) {
    const Terms x = bits_as<Terms>(first), y = bits_as<Terms>(second);
    if constexpr (kHalf) {
      sums = __builtin_amdgcn_mfma_f32_16x16x16f16(x, y, sums, 0, 0, 0);
    } else {
      sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(x, y, sums, 0, 0, 0);
    }
  };
  add({a.x, a.y}, {b.x, b.y});
  add({a.z, a.w}, {b.z, b.w});
#endif
}

// One load, from an address aligned to 4 bytes. The compiler would otherwise use a flat load for a
// pointer of unknown origin, and every wait for LDS would wait for that too.
template <class T>
FMLA_DEVICE T load_global(const void* source) {
  typedef Packed<uint32_t, sizeof(T) / 4> Words __attribute__((aligned(4)));
  return bits_as<T>(*(const __attribute__((address_space(1))) Words*)source);
}

// The compiler moves no instruction across it.
FMLA_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// One access of LDS, which the compiler might otherwise cut into words that meet in a bank.
template <class T>
FMLA_DEVICE T load_shared(const T& source) {
  return bits_as<T>(reinterpret_cast<const Packed<uint32_t, sizeof(T) / 4>&>(source));
}

template <class T>
FMLA_DEVICE void store_shared(T& target, T value) {
  using Words = Packed<uint32_t, sizeof(T) / 4>;
  reinterpret_cast<Words&>(target) = bits_as<Words>(value);
}

// A copy in LDS of a kernel's one argument. Read directly, it would all be held in scalar
// registers, and spill. A field that lanes index would be a load from global memory, which returns
// only after all the tokens in flight.
template <class Arguments>
class Parked {
 public:
  // A barrier lies between this and `get`.
  template <int kThreads>
  FMLA_DEVICE void fill() {
    const uint32_t* const source = (const uint32_t*)__builtin_amdgcn_kernarg_segment_ptr();
    for (int i = threadIdx.x; i < sizeof(Arguments) / 4; i += kThreads) {
      __builtin_memcpy(bytes_ + 4 * i, source + i, 4);
    }
  }

  FMLA_DEVICE const Arguments& get() const { return *reinterpret_cast<const Arguments*>(bytes_); }

 private:
  alignas(16) std::byte bytes_[sizeof(Arguments)];
};

}  // namespace fmla
