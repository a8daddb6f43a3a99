// Where a thread's scores lie when 64 query rows take the long axis of the products.
#pragma once

#include "common/loop/storage.cuh"

namespace fmla {

struct WideLayout {
  static constexpr int kRows = 64, kThreadRows = 2;

  struct Exchange {};  // a row's tokens are all in one warp

  static FMLA_DEVICE int warp_row() { return threadIdx.x / kWarpSize % kGroupWarps * 16; }
  static FMLA_DEVICE int row(int r) { return warp_row() + r * 8 + lane_id() / 4; }
  static constexpr int index(int r, int column) { return column / 2 * 4 + r * 2 + column % 2; }

  // This lane's address in the warp's 16 x 16 block number `step` of a chunk.
  static FMLA_DEVICE uint32_t matrix_offset(int step) {
    return piece_offset<kUpperGroupBytes>(warp_row() + lane_id() % 16, lane_id() / 16) ^
           step * kStepBytes;
  }

  template <class Storage>
  class ScoresOf {
   public:
    static constexpr int kThreadTokens = 16;
    static FMLA_DEVICE int first_token() { return fresh_lane_id() % 4 * 2; }
    static constexpr int token_step(int t) { return t / 2 * 8 + t % 2; }
    static FMLA_DEVICE bool leads_rows() { return lane_id() % 4 == 0; }
    static FMLA_DEVICE int row_to_finish() { return fresh_lane_id() % 4; }

    FMLA_DEVICE auto& sums() { return s_; }
    FMLA_DEVICE float& at(int r, int t) { return s_[index(r, t)]; }

    // Of this warp's rows. Also makes sure that every warp is done with the tile's RoPE chunk.
    static FMLA_DEVICE bool any_row(bool condition) {
      if constexpr (Storage::kChunks > kValueChunks) sync_score_group();
      return any_lane(condition);
    }

    static FMLA_DEVICE void max_over_tokens(float (&x)[kThreadRows], Exchange&) {
#pragma unroll
      for (float& v : x) {
        for (int mask = 1; mask < 4; mask *= 2) v = fmaxf(v, from_lane_xor(v, mask));
      }
    }

    static FMLA_DEVICE void sum_over_tokens(float (&x)[kThreadRows], Exchange&) {
#pragma unroll
      for (float& v : x) {
        for (int mask = 1; mask < 4; mask *= 2) v += from_lane_xor(v, mask);
      }
    }

    FMLA_DEVICE void store_weights(SlabView<kUpperGroupBytes> target) {
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        store_matrices(target.address + matrix_offset(step),
                       pack_8<typename Storage::Element>(s_ + 8 * step));
      }
    }

   protected:
    float s_[32];
  };
};

}  // namespace fmla
