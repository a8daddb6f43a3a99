// O^T = V^T P^T. A warp has one chunk of 64 channels, and so one scale for each token. That goes on
// the weights, which are fewer than the values.
//
// Of every 16 channels a lane has two neighbours, as a transposed 16-bit load of bytes leaves them.
#pragma once

#include "sparse/lockstep/block.cuh"

namespace fmla::lockstep {

template <class T>
struct Target {
  T* channels;
  bool live;
};

template <class Shape>
class Values {
 public:
  explicit FMLA_DEVICE Values(int warp) : chunk_(warp) {}

  struct Widened {
    uint4 values[kChunkSteps][kTileTokens / 16];  // by 16 channels and 16 tokens
    uint32_t factors;  // float16 scale / unit, of tokens 2 * lane_id() and the next
    float unit_change;
  };

  // Takes all that it needs of the tile into registers.
  FMLA_DEVICE void widen(const StagedTile& tile, Widened& widened) {
    if (is_rope()) return read_rope(tile, widened);
    float scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      scales[i] = Storage::scale(tile.rows[2 * lane_id() + i], chunk_ / Storage::kScaleChunks);
#pragma unroll
    for (int piece = 0; piece < kChunkSteps; ++piece) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 c = each_word(load_matrices_transposed(tile.address(32 * half + lane_id()) +
                                                           chunk_ * 64 + piece * 16),
                                  transpose_bytes);
        widened.values[piece][2 * half] = widen_8<E4m3>(c.x, c.y);
        widened.values[piece][2 * half + 1] = widen_8<E4m3>(c.z, c.w);
      }
    }
    // Scaled values fit float16. The unit never falls, so what has been summed only ever shrinks.
    const int previous = unit_;
    unit_ = max(unit_, unit_exponent(max_over_warp(exponent_of_codes(scales))));
    const float inverse = power_of_two(-unit_);
    widened.factors = Float16::pack(scales[0] * inverse, scales[1] * inverse);
    widened.unit_change = power_of_two(previous - unit_);
  }

  FMLA_DEVICE void add(const Widened& widened, const Handed<Shape>& handed) {
    scale(handed.decay, is_rope() ? 1 : widened.unit_change);
    if (is_rope()) {
#pragma unroll
      for (int term = 1; term <= 2; ++term) {
        multiply<Bfloat16>(widened, handed, term, [](uint32_t pair, int) { return pair; });
      }
    } else {
      multiply<Float16>(widened, handed, 0, [&](uint32_t pair, int first_pair) {
        return Float16::product(pair, from_lane(widened.factors, first_pair + in_quad()));
      });
    }
  }

  // `target(row)` gives the Target of a row of the block.
  template <class Result, class Find>
  FMLA_DEVICE void store(const Memory<Shape>& memory, Find target) {
    scale(memory.normaliser, is_rope() ? 1 : power_of_two(unit_ - kHeadroom));
    store_rows<Result>(target);
  }

  // As float16 numbers, which count the unit that is stored for each row.
  template <class Find>
  FMLA_DEVICE void store_in_units(const Memory<Shape>& memory, float* units, Find target) {
    // A mean of scaled values fits float16 as they do.
    scale(memory.normaliser, is_rope() ? 1 : power_of_two(-kHeadroom));
    for_each_row([&](int block, int e, int row) {
      const int unit = is_rope() ? fit_float16(block, e) : unit_;
      if (quad() == 0) units[row * Partials::kRowUnits + chunk_] = power_of_two(unit);
    });
    store_rows<Float16>(target);
  }

 private:
  using Storage = typename Shape::Storage;
  static constexpr int kRowBlocks = Shape::kRowBlocks;

  FMLA_DEVICE bool is_rope() const { return Shape::kRopeIsValue && chunk_ == Storage::kCodeChunks; }

  static FMLA_DEVICE void read_rope(const StagedTile& tile, Widened& widened) {
#pragma unroll
    for (int piece = 0; piece < kChunkSteps; ++piece) {
      const auto both_tokens = [&](int first) {
        const auto channels = [&](int token) {
          return reinterpret_cast<const uint32_t*>(tile.rows[token] +
                                                   Storage::kRopeAt)[8 * piece + quad()];
        };
        const uint32_t x = channels(first + 2 * in_quad()), y = channels(first + 2 * in_quad() + 1);
        return uint2{__byte_perm(x, y, 0x5410), __byte_perm(x, y, 0x7632)};
      };
#pragma unroll
      for (int step = 0; step < kTileTokens / 16; ++step) {
        const uint2 x = both_tokens(16 * step), y = both_tokens(16 * step + 8);
        widened.values[piece][step] = {x.x, x.y, y.x, y.y};
      }
    }
  }

  // `adjust(weights, first_pair)` gives a lane's two, of eight tokens from 2 * first_pair on.
  template <class Number, class Adjust>
  FMLA_DEVICE void multiply(const Widened& widened, const Handed<Shape>& handed, int term,
                            Adjust adjust) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        const uint4 w = load_matrices(shared_address(
            &handed.weights[term][8 * block + lane_id() % 8][8 * half + lane_id() / 8 * 2]));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int step = 2 * half + i;
          const uint2 weights{adjust(i ? w.z : w.x, 8 * step), adjust(i ? w.w : w.y, 8 * step + 4)};
#pragma unroll
          for (int piece = 0; piece < kChunkSteps; ++piece) {
            multiply_in_warp<Number>(sums_[piece][block], widened.values[piece][step], weights);
          }
        }
      }
    }
  }

  template <class Visit>
  static FMLA_DEVICE void for_each_row(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) visit(i / 2, i % 2, i / 2 * 8 + 2 * in_quad() + i % 2);
  }

  FMLA_DEVICE void scale_row(int block, int e, float factor) {
#pragma unroll
    for (auto& piece : sums_) piece[block][e] *= factor, piece[block][2 + e] *= factor;
  }

  FMLA_DEVICE void scale(const float (&by_row)[Shape::kRows], float common) {
    for_each_row([&](int block, int e, int row) { scale_row(block, e, by_row[row] * common); });
  }

  // Returns the exponent of the unit that the row then counts.
  FMLA_DEVICE int fit_float16(int block, int e) {
    float largest = 0;
#pragma unroll
    for (auto& piece : sums_)
      largest = fmaxf(largest, fmaxf(fabsf(piece[block][e]), fabsf(piece[block][2 + e])));
    for (int mask = 4; mask < kWarpSize; mask *= 2)
      largest = fmaxf(largest, from_lane_xor(largest, mask));
    const int unit =
        unit_exponent(exponent_above(largest) + 1);  // so that rounding cannot overflow
    scale_row(block, e, power_of_two(-unit));
    return unit;
  }

  template <class Result, class Find>
  FMLA_DEVICE void store_rows(Find target) const {
    for_each_row([&](int block, int e, int row) {
      const auto [channels, live] = target(row);
#pragma unroll
      for (int piece = 0; piece < kChunkSteps; ++piece) {
        const float first = sums_[piece][block][e], second = sums_[piece][block][2 + e];
        auto* const pair = channels + chunk_ * 64 + piece * 16 + 2 * quad();
        if constexpr (std::is_same_v<Result, float>) {
          if (live) *reinterpret_cast<float2*>(pair) = {first, second};
        } else {
          if (live) *reinterpret_cast<uint32_t*>(pair) = Result::pack(first, second);
        }
      }
    });
  }

  const int chunk_;
  int unit_ = unit_exponent(-127);  // the exponent of the unit that scaled values count
  float sums_[kChunkSteps][kRowBlocks][4] = {};
};

}  // namespace fmla::lockstep
