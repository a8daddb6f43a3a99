// The narrow loop, for up to 32 query rows. Memory bounds it, or the SM's intake of tokens from L2.
//
// Tokens and channels take the 64-long axis of the products, S^T = K Q^T and O^T = V^T P^T, so no
// head is padded to 64. A tile is done in about half the time it takes to arrive, so two stages
// keep the memory busy. Queries have two buffers of their own: loads run on across requests.
#pragma once

#include "common/fold.cuh"
#include "common/loop/storage.cuh"

namespace fmla {

// Where a thread's scores and outputs lie. The loop for encoded tokens (direct.cuh) has the same.
template <class Storage, int kRows_>
struct NarrowLayout {
  using Element = typename Storage::Element;
  static constexpr int kChunks = Storage::kChunks, kRows = kRows_;
  static constexpr bool kQueriesInRing = false, kFp8Scores = false;

  // [row][warp]: a row's tokens are spread over the four warps.
  struct Exchange {
    float4 maxima[kRows], sums[kRows];
  };

  // A thread holds two tokens (or channels) of each of these rows.
  static constexpr int kThreadRows = kRows / 4;
  static FMLA_DEVICE int row(int r) { return r / 2 * 8 + lane_id() % 4 * 2 + r % 2; }
  static constexpr int index(int r, int half) { return r / 2 * 4 + half * 2 + r % 2; }
  static FMLA_DEVICE int long_index(int half) {
    return threadIdx.x / kWarpSize % kGroupWarps * 16 + half * 8 + lane_id() / 4;
  }

  class Scores {
   public:
    static constexpr int kThreadTokens = 2;
    static FMLA_DEVICE int first_token() { return long_index(0); }
    static constexpr int token_step(int t) { return 8 * t; }
    static FMLA_DEVICE bool leads_rows() { return threadIdx.x % kGroupThreads < 4; }
    static FMLA_DEVICE int row_to_finish() { return threadIdx.x % kGroupThreads / 4; }

    FMLA_DEVICE float& at(int r, int t) { return s_[index(r, t)]; }

    // Of this warp's rows. Also makes sure that every warp is done with the tile's keys.
    static FMLA_DEVICE bool any_row(bool condition) {
      return any_lane(any_thread<1, kGroupThreads>(condition));
    }

    static FMLA_DEVICE void max_over_tokens(float (&x)[kThreadRows], Exchange& exchange) {
      reduce(x, exchange.maxima, [](float a, float b) { return fmaxf(a, b); });
    }

    static FMLA_DEVICE void sum_over_tokens(float (&x)[kThreadRows], Exchange& exchange) {
      reduce(x, exchange.sums, [](float a, float b) { return a + b; });
    }

    template <class View>
    FMLA_DEVICE void store_weights(View target) {
      const int warp = threadIdx.x / kWarpSize % kGroupWarps, lane = lane_id();
      if constexpr (kRows == 8) {
        store_matrices_transposed(target.piece(lane % 8, 2 * warp + lane / 8 % 2),
                                  uint2{Element::pack(s_[0], s_[1]), Element::pack(s_[2], s_[3])});
      }
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) {
        store_matrices_transposed(
            target.piece(16 * i + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2),
            pack_8<Element>(s_ + 8 * i));
      }
    }

   protected:
    // Waits for the products that make up the scores.
    template <int kParts>
    FMLA_DEVICE void add_up(float (&parts)[kParts][kRows / 2]) {
      wait_products<0>(parts);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        s_[i] = parts[0][i];
        for (int part = 1; part < kParts; ++part) s_[i] += parts[part][i];
      }
    }

    float s_[kRows / 2];

   private:
    template <class Combine>
    static FMLA_DEVICE void reduce(float (&x)[kThreadRows], float4 (&exchange)[kRows], Combine f) {
#pragma unroll
      for (int mask = 4; mask < kWarpSize; mask *= 2) {
#pragma unroll
        for (float& v : x) v = f(v, from_lane_xor(v, mask));
      }
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        float* const by_warp = reinterpret_cast<float*>(&exchange[row(r)]);
        if (lane_id() < 4) by_warp[threadIdx.x / kWarpSize % kGroupWarps] = x[r];
      }
      sync_score_group();
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        const float4 v = exchange[row(r)];
        x[r] = f(f(v.x, v.y), f(v.z, v.w));
      }
    }
  };

  // 256 channels of every row. A thread's two of a chunk are neighbours, or 8 apart.
  template <bool kNeighbours>
  class OutputOf {
   public:
    using Layout = NarrowLayout;

    FMLA_DEVICE void scale(int r, float factor) {
#pragma unroll
      for (auto& chunk : o_) chunk[index(r, 0)] *= factor, chunk[index(r, 1)] *= factor;
    }

    // The largest magnitude of this warp's channels of a row, and which unit they have.
    FMLA_DEVICE float largest_in_warp(int r) const {
      float x = 0;
#pragma unroll
      for (int i = 0; i < 2 * kHalfChunks; ++i) x = fmaxf(x, fabsf(o_[i / 2][index(r, i % 2)]));
      for (int mask = 4; mask < kWarpSize; mask *= 2) x = fmaxf(x, from_lane_xor(x, mask));
      return x;
    }
    static FMLA_DEVICE int unit_index() { return threadIdx.x / kWarpSize % kGroupWarps; }

    // `Result` is float, or a 16-bit format.
    template <class Result, class T>
    FMLA_DEVICE void store(int r, T* target, bool live) const {
      // 16-bit channels that lie 8 apart are traded for neighbours, so that sectors are whole.
      constexpr bool kTraded = !kNeighbours && !std::is_same_v<T, float>;
      const int own = lane_id() / 4;
      target += long_index(0) + (kNeighbours ? own : kTraded ? own % 2 * 7 : 0);
#pragma unroll
      for (int chunk = 0; chunk < kHalfChunks; ++chunk, target += 64) {
        const float first = o_[chunk][index(r, 0)], second = o_[chunk][index(r, 1)];
        if constexpr (std::is_same_v<T, float>) {
          if (live) target[0] = first, target[kNeighbours ? 1 : 8] = second;
        } else {
          uint32_t pair = Result::pack(first, second);
          if (kTraded) pair = __byte_perm(pair, from_lane_xor(pair, 4), own % 2 ? 0x3276 : 0x5410);
          if (live) *reinterpret_cast<uint32_t*>(target) = pair;
        }
      }
    }

   protected:
    float o_[kHalfChunks][kRows / 2] = {};
  };
};

template <class Storage_, int kRows_>
struct Narrow : NarrowLayout<Storage_, kRows_> {
  using Layout = NarrowLayout<Storage_, kRows_>;
  using Storage = Storage_;
  using typename Layout::Element;
  static constexpr int kUpperStages = kRows_ <= 16 ? 3 : 2, kQueryBuffers = 2;  // as room allows
  static constexpr bool kTakesTurns = false;
  static constexpr bool kDirect = false, kLowerFirst = kUpperStages > kLowerStages;
  static constexpr int kLoaderRegisters = 128, kScoreRegisters = 128, kValueRegisters = 128;
  using Stages = SlabStages<kUpperStages>;

  struct Buffers {
    LowerSlab<kRows_> lower_queries[kQueryBuffers];
    UpperSlab<kRows_> upper_queries[kQueryBuffers];
    FoldFactors folds[kUpperStages][kRows_];  // only for a Source that folds
  };

  class Scores : public Layout::Scores {
   public:
    FMLA_DEVICE auto& sums() { return parts_; }

    // Issues product number kStep of a half.
    template <Half kHalf, bool kFirstHalf, int kStep>
    FMLA_DEVICE void add(Buffers& buffers, int segment, AlongChannels keys) {
      const int buffer = segment % kQueryBuffers;
      const AlongChannels queries = kHalf == kUpper
                                        ? buffers.upper_queries[buffer].along_channels()
                                        : buffers.lower_queries[buffer].along_channels();
      multiply<Element, !kFirstHalf || kStep >= kParts>(
          parts_[kStep % kParts], keys + step_offset(kStep), queries + step_offset(kStep));
    }

    FMLA_DEVICE void wait() { this->add_up(parts_); }

   private:
    // So short a product would wait for the one before it, if both had the same sums.
    static constexpr int kParts = kRows_ <= 16 ? 4 : 2;
    float parts_[kParts][kRows_ / 2];
  };

  class Output : public Layout::template OutputOf<false> {
    using Layout::template OutputOf<false>::o_;

   public:
    FMLA_DEVICE void issue(AlongChannels weights, AlongTokens values) {
      pin(o_);
      begin_products();
#pragma unroll
      for (int step = 0; step < kTileTokens / 16; ++step) {
#pragma unroll
        for (int chunk = 0; chunk < kHalfChunks; ++chunk) {
          multiply<Element>(o_[chunk], values.rows_on(16 * step) + chunk * kAtomBytes,
                            weights + step * kStepBytes);
        }
      }
      commit_products();
    }

    FMLA_DEVICE void wait() { wait_products<0>(o_); }

    FMLA_DEVICE void fold(int r, FoldStep step, const Output& piece) {
#pragma unroll
      for (int i = 0; i < 2 * kHalfChunks; ++i) {
        const int at = Layout::index(r, i % 2);
        o_[i / 2][at] = step(o_[i / 2][at], piece.o_[i / 2][at]);
      }
    }
  };
};

}  // namespace fmla
