// How the waves of a block share the query rows and the channels of a latent cache.
#pragma once

#include "common/cdna_loop/steps.cuh"

namespace fmla {

// A block's waves are [16 rows, slice of the channels]. The waves of the same rows add up their
// partial scores, and each then takes the same softmax: that is cheaper than passing it on.
template <int kRows_>
struct Waves {
  static constexpr int kRows = kRows_, kSlices = kBlockWaves * kLines / kRows;

  static FMLA_DEVICE int slice() { return warp_id() % kSlices; }
  static FMLA_DEVICE int row() { return warp_id() / kSlices * kLines + line_id(); }
  static FMLA_DEVICE bool leads_row() { return slice() == 0 && quarter_id() == 0; }

  // A barrier lies between one call of a method and the next.
  class Exchange {
   public:
    FMLA_DEVICE void add_slices(float (&scores)[kLaneTokens]) {
      if constexpr (kSlices > 1) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float* const x = scores + 4 * half;
          store_shared(partial_[warp_id()][half][lane_id()], Sums{x[0], x[1], x[2], x[3]});
        }
        __syncthreads();
        const auto* const slices = partial_ + warp_id() / kSlices * kSlices;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Sums total = load_shared(slices[0][half][lane_id()]);
#pragma unroll
          for (int s = 1; s < kSlices; ++s) total += load_shared(slices[s][half][lane_id()]);
#pragma unroll
          for (int i = 0; i < 4; ++i) scores[4 * half + i] = total[i];
        }
      }
    }

    FMLA_DEVICE float largest_of_row(float x) {
      x = over_quarters(x, fmaxf);
      if constexpr (kSlices > 1) {
        if (quarter_id() == 0) largest_[warp_id()][line_id()] = x;
        __syncthreads();
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
          x = fmaxf(x, largest_[warp_id() / kSlices * kSlices + s][line_id()]);
        }
      }
      return x;
    }

   private:
    Sums partial_[kSlices > 1 ? kBlockWaves : 1][2][kSlices > 1 ? kWarpSize : 1];
    float largest_[kBlockWaves][kLines];
  };
};

}  // namespace fmla
