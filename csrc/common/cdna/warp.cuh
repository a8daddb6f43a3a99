// Lane exchanges and barriers. A warp is a wavefront.
#pragma once

#include "common/cdna/language.cuh"

namespace fmla {

constexpr int kWarpSize = 64;

FMLA_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }

// Applies `move` to each 32 bits of a value.
template <class T, class Move>
FMLA_DEVICE T by_words(T value, Move move) {
  struct Words {
    int at[sizeof(T) / 4];
  } words = bits_as<Words>(value);
#pragma unroll
  for (int& word : words.at) word = move(word);
  return bits_as<T>(words);
}

template <class T>
FMLA_DEVICE T from_lane(T value, int lane) {
  return by_words(value, [&](int word) { return __builtin_amdgcn_ds_bpermute(4 * lane, word); });
}

template <class T>
FMLA_DEVICE T from_lane_xor(T value, int mask) {
  return from_lane(value, lane_id() ^ mask);
}

template <class T>
FMLA_DEVICE T from_lane_below(T value, int distance) {
  return from_lane(value, max(lane_id() - distance, 0));
}

// Tells the compiler that all lanes agree, so that the value can live in scalar registers.
template <class T>
FMLA_DEVICE T uniform(T value) {
  return by_words(value, [](int word) { return __builtin_amdgcn_readfirstlane(word); });
}

FMLA_DEVICE int warp_id() { return uniform<int>(threadIdx.x / kWarpSize); }
FMLA_DEVICE uint64_t lanes_where(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
FMLA_DEVICE bool any_lane(bool condition) { return lanes_where(condition) != 0; }
FMLA_DEVICE int count_lanes(uint64_t lanes) { return __builtin_popcountll(lanes); }
FMLA_DEVICE int first_lane(uint64_t lanes) { return __builtin_ctzll(lanes); }

// Combines the values of the lanes that differ only in the bits from kLeast to below kEnd.
template <int kLeast = 1, int kEnd = kWarpSize, class T, class Combine>
FMLA_DEVICE T over_lanes(T value, Combine combine) {
#pragma unroll
  for (int mask = kLeast; mask < kEnd; mask *= 2)
    value = combine(value, from_lane_xor(value, mask));
  return value;
}

FMLA_DEVICE int64_t sum_over_warp(int64_t value) {
  return over_lanes(value, [](int64_t a, int64_t b) { return a + b; });
}

// A block has one barrier, so kThreads must be all its threads.
template <int kId, int kThreads>
FMLA_DEVICE void sync_threads() {
  __syncthreads();
}

// The kernels of a stream never overlap, and loads take neither hints nor a policy at run time.
FMLA_DEVICE void wait_for_previous_kernel() {}
FMLA_DEVICE void wait_for_previous_kernel_only_now() {}
FMLA_DEVICE void let_next_kernel_start() {}
template <class T>
FMLA_DEVICE T* settled(T* address) {
  return address;
}
template <class T>
FMLA_DEVICE T load_early(const T& source) {
  return source;
}
enum class L2Policy { kNormal };

}  // namespace fmla
