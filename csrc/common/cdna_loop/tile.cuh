// The tokens of one step of the loop in LDS, and the two products that read them.
//
// Tokens and channels take the M axis, S^T = K Q^T and O^T = V^T P^T. A lane's scores, weights and
// outputs then all belong to one query row, its line, and weights never leave their registers.
#pragma once

#include "common/cdna/mfma.cuh"
#include "params.h"

namespace fmla {

constexpr int kStepTokens = kInnerTerms;
constexpr int kLaneTokens = kStepTokens / 4;  // a lane scores those from 8 * quarter on
constexpr int kPieceChannels = 8;             // 16 bytes

// Values are multiplied in blocks of 16 lines, each of so many neighbouring channels. Product c of
// a block takes channel c of every line, so a lane ends up with whole pieces.
constexpr int line_channels(int channels) { return channels % 128 ? 4 : 8; }

FMLA_DEVICE uint2 half_of(uint4 v, bool second) { return {second ? v.z : v.x, second ? v.w : v.y}; }

// Rows of 16-bit channels. LDS serves a 16-byte read four lanes at a time from two neighbouring
// quarters. Two pieces of padding keep keys in different banks; values need those quarters' tokens
// 8 rows apart.
template <int kChannels>
class Tile {
 public:
  FMLA_DEVICE uint4* token(int index) {
    return rows_[row_of(index / 4 % 2, index / kLaneTokens * 4 + index % 4)];
  }

  // The A operand of one of the two products of Q K^T over 32 channels.
  FMLA_DEVICE uint4 keys(int product, int first_channel) const {
    const uint4* const own = rows_[row_of(product, line_id())] + quarter_id();
    return load_shared(own[first_channel / kPieceChannels]);
  }

  // The A operands of a block of values: a lane reads its 8 tokens, and transposes them.
  template <int kLineChannels>
  FMLA_DEVICE void values(int first_channel, uint4 (&operands)[kLineChannels]) const {
    const uint4* const own = rows_[row_of(0, 4 * quarter_id())] + first_channel / kPieceChannels +
                             line_id() * kLineChannels / kPieceChannels;
    Packed<uint32_t, 4> v[kLaneTokens];
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) {
      const uint4 piece = load_shared(own[row_of(t / 4, t % 4) * kRowPieces]);
      const uint2 first = half_of(piece, kLineChannels < kPieceChannels && line_id() % 2);
      v[t] = {first.x, first.y, piece.z, piece.w};
    }
#pragma unroll
    for (int c = 0; c < kLineChannels; ++c) {
      const auto pair = [&](int t) {
        return (c % 2 ? high_halves : low_halves)(v[t][c / 2], v[t + 1][c / 2]);
      };
      operands[c] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

 private:
  static constexpr int kRowPieces = kChannels / kPieceChannels + 2;

  // Where the token lies that is row `line` of the M axis in one of the products of Q K^T.
  static FMLA_DEVICE int row_of(int product, int line) {
    return kLines * product + line / 4 % 2 * 8 + line / 8 * 4 + line % 4;
  }

  uint4 rows_[kStepTokens][kRowPieces];
};

// A lane's tokens, against its query row.
class Scores {
 public:
  FMLA_DEVICE float operator[](int token) const { return sums_[token / 4][token % 4]; }

  // Adds 32 channels, of which `query` has those of this lane's quarter.
  template <class Element, class Keys>
  FMLA_DEVICE void add(const Keys& tile, int first_channel, uint4 query) {
#pragma unroll
    for (int product = 0; product < 2; ++product) {
      multiply<Element>(sums_[product], tile.keys(product, first_channel), query);
    }
  }

 private:
  Sums sums_[2] = {};
};

// kChannels channels of 16 query rows.
template <class Element, int kChannels>
class Output {
 public:
  template <class Values>
  FMLA_DEVICE void add(const Values& tile, int first_channel, uint4 weights) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint4 operands[kLineChannels];
      tile.values(first_channel + block * kBlockChannels, operands);
#pragma unroll
      for (int c = 0; c < kLineChannels; ++c)
        multiply<Element>(sums_[block][c], operands[c], weights);
    }
  }

  FMLA_DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < kChannels / kLines; ++i)
      sums_[i / kLineChannels][i % kLineChannels] *= factor;
  }

  // Calls visit(first channel, its 8 numbers times `factor`) for each of this lane's pieces.
  template <class Visit>
  FMLA_DEVICE void for_each_piece(float factor, Visit visit) const {
    constexpr int kOwn = 4 * kLineChannels;  // of a block
#pragma unroll
    for (int first = 0; first < kBlocks * kOwn; first += kPieceChannels) {
      float piece[kPieceChannels];
#pragma unroll
      for (int i = 0; i < kPieceChannels; ++i) {
        const int own = first % kOwn + i;
        piece[i] = sums_[first / kOwn][own % kLineChannels][own / kLineChannels] * factor;
      }
      visit(first / kOwn * kBlockChannels + quarter_id() * kOwn + first % kOwn, piece);
    }
  }

  // The largest magnitude in this lane.
  FMLA_DEVICE float largest() const {
    float top = 0;
    for_each_piece(1, [&](int, const float* x) {
#pragma unroll
      for (int c = 0; c < kPieceChannels; ++c) top = fmaxf(top, fabsf(x[c]));
    });
    return top;
  }

  template <class Result>
  FMLA_DEVICE void store(uint16_t* channels, float factor) const {
    for_each_piece(factor, [&](int first, const float* x) {
      *reinterpret_cast<uint4*>(channels + first) = pack_8<Result>(x);
    });
  }

  FMLA_DEVICE void store(Dtype dtype, uint16_t* channels, float factor) const {
    dtype == Dtype::kBfloat16 ? store<Bfloat16>(channels, factor)
                              : store<Float16>(channels, factor);
  }

  FMLA_DEVICE void store(float* channels, float factor) const {
    for_each_piece(factor, [&](int first, const float* x) {
      float4* const target = reinterpret_cast<float4*>(channels + first);
      target[0] = {x[0], x[1], x[2], x[3]}, target[1] = {x[4], x[5], x[6], x[7]};
    });
  }

 private:
  static constexpr int kLineChannels = line_channels(kChannels);
  static constexpr int kBlockChannels = kLines * kLineChannels,
                       kBlocks = kChannels / kBlockChannels;
  Sums sums_[kBlocks][kLineChannels] = {};
};

}  // namespace fmla
