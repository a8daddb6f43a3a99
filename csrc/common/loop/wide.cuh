// The wide loop, for blocks of 64 query rows. A tile is 1,152 cycles of Q K^T and 1,024 of P V; the
// scorer, which does Q K^T and the softmax one after the other, bounds it.
//
//     tensor cores   | Q K^T (i + 1) | P V lower (i), P V upper (i) | Q K^T (i + 2) | ...
//     scorer         | Q K^T (i + 1) | softmax (i + 1)              | Q K^T (i + 2) | ...
//
// P V waits for its turn so that it fills the softmax. That keeps a tile longer, so the half that
// is needed first has a third stage. The room comes from keeping the queries' upper half in
// registers, which also spares shared-memory bandwidth; it arrives through the ring like a tile.
#pragma once

#include "common/loop/wide_layout.cuh"

namespace fmla {

template <class Storage_>
struct Wide : WideLayout {
  using Storage = Storage_;
  using Element = typename Storage::Element;
  static constexpr int kChunks = Storage::kChunks;
  static constexpr int kUpperStages = Storage::kEncoded ? 2 : 3, kQueryBuffers = 1;
  static constexpr bool kQueriesInRing = true, kTakesTurns = true, kLowerFirst = true;
  static constexpr bool kDirect = false, kFp8Scores = false;
  // The four budgets add up to 512. Products cannot use a thread's first 24 registers or last 2.
  static constexpr int kValueRegisters = 160;
  static constexpr int kScoreRegisters = !Storage::kEncoded       ? 152
                                         : kChunks > kValueChunks ? 144
                                                                  : 136;
  static constexpr int kLoaderRegisters = 512 - 2 * kValueRegisters - kScoreRegisters;

  struct StagesWithStaging : SlabStages<kUpperStages> {
    StagedTile staging;
    // Float16 scale / unit, and what that lacks, by scale and token.
    uint32_t factors[V4::kScales][kTileTokens];
    int4 exponents[kLowerStages];  // of the largest number that each loader warp has
  };
  using Stages = std::conditional_t<Storage::kEncoded, StagesWithStaging, SlabStages<kUpperStages>>;

  struct Buffers {
    LowerSlab<kRows> lower_queries[1];
  };

  class Scores : public WideLayout::ScoresOf<Storage> {
    using WideLayout::ScoresOf<Storage>::s_;

   public:
    FMLA_DEVICE void take_upper_queries(uint32_t slab) {
#pragma unroll
      for (int step = 0; step < kUpperSteps; ++step) {
        q_[step] = load_matrices(slab + step / kChunkSteps * kAtomBytes +
                                 matrix_offset(step % kChunkSteps));
      }
    }

    // Issues product number kStep of a half.
    template <Half kHalf, bool kFirstHalf, int kStep>
    FMLA_DEVICE void add(Buffers& buffers, int, AlongChannels keys) {
      constexpr bool kAdd = !kFirstHalf || kStep > 0;
      if constexpr (kHalf == kUpper) {
        multiply<Element, kAdd>(s_, q_[kStep], keys + step_offset(kStep));
      } else {
        const AlongChannels queries = buffers.lower_queries[0].along_channels();
        multiply<Element, kAdd>(s_, queries + step_offset(kStep), keys + step_offset(kStep));
      }
    }

    FMLA_DEVICE void wait() { wait_products<0>(s_); }

   private:
    static constexpr int kUpperSteps = (kChunks - kHalfChunks) * kChunkSteps;
    uint4 q_[kUpperSteps];
  };

  // 256 channels of every row.
  class Output {
   public:
    using Layout = WideLayout;

    FMLA_DEVICE void scale(int r, float factor) {
#pragma unroll
      for (int column = 0; column < 64; ++column) at(r, column) *= factor;
    }

    FMLA_DEVICE void issue(AlongChannels weights, AlongTokens values) {
      pin(o_);
      begin_products();
#pragma unroll
      for (int step = 0; step < kTileTokens / 16; ++step) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          multiply<Element>(o_[half], weights + step * kStepBytes,
                            values.rows_on(16 * step) + half * 2 * kAtomBytes);
        }
      }
      commit_products();
    }

    FMLA_DEVICE void wait() { wait_products<0>(o_); }

    // The largest magnitude of a row. Its four lanes write the same unit for its four quarters.
    FMLA_DEVICE float largest_in_warp(int r) {
      float x = 0;
#pragma unroll
      for (int column = 0; column < 64; ++column) x = fmaxf(x, fabsf(at(r, column)));
      for (int mask = 1; mask < 4; mask *= 2) x = fmaxf(x, from_lane_xor(x, mask));
      return x;
    }
    static FMLA_DEVICE int unit_index() { return lane_id() % 4; }

    template <class>
    FMLA_DEVICE void store(int r, float* target, bool live) {
      if (!live) return;
      float2* const pairs = reinterpret_cast<float2*>(target) + lane_id() % 4;
#pragma unroll
      for (int j = 0; j < 32; ++j) pairs[4 * j] = {at(r, 2 * j), at(r, 2 * j + 1)};
    }

    // The four lanes of a row trade pairs until each has 16 consecutive bytes.
    template <class Result, class... Hint>
    FMLA_DEVICE void store(int r, uint16_t* target, bool live, Hint... hint) {
      uint4* const pieces = reinterpret_cast<uint4*>(target) + lane_id() % 4;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const auto pair = [&](int j) {
          return Result::pack(at(r, 8 * k + 2 * j), at(r, 8 * k + 2 * j + 1));
        };
        uint4 v{pair(0), pair(1), pair(2), pair(3)};
        trade(v.x, v.y, 1), trade(v.z, v.w, 1), trade(v.x, v.z, 2), trade(v.y, v.w, 2);
        if (live) store_global(pieces + 4 * k, v, hint...);
      }
    }

   private:
    // Transposes a 2 x 2 block that two lanes hold a row each of.
    static FMLA_DEVICE void trade(uint32_t& first, uint32_t& second, int mask) {
      const bool upper = lane_id() & mask;
      const uint32_t received = from_lane_xor(upper ? first : second, mask);
      first = upper ? received : first;
      second = upper ? second : received;
    }

    FMLA_DEVICE float& at(int r, int column) { return o_[column / 32][index(r, column % 32)]; }

    // One product cannot name more registers than the kernel is launched with.
    float o_[2][64] = {};
  };
};

}  // namespace fmla
