// The tokens of one step of the loop in LDS, and the two products that read them.
//
// Tokens and channels take the M axis, S^T = K Q^T and O^T = V^T P^T. A lane's scores, weights and
// outputs then all belong to one query row, its line, and weights never leave their registers.
#pragma once

#include "common/cdna/mfma.cuh"

namespace fmla {

constexpr int kStepTokens = kInnerTerms;
constexpr int kLaneTokens = kStepTokens / 4;  // a lane scores those from 8 * quarter on
constexpr int kPieceChannels = 8;             // 16 bytes

// Rows of 16-bit channels. LDS serves a 16-byte read four lanes at a time from two neighbouring
// quarters. Two pieces of padding keep keys in different banks; values need those quarters' tokens
// 8 rows apart.
template <int kChannels>
struct Tile {
  uint4 rows[kStepTokens][kChannels / kPieceChannels + 2];

  // Where the token lies that is row `line` of the M axis in one of the two products of Q K^T.
  static FMLA_DEVICE int row_of(int product, int line) {
    return kLines * product + line / 4 % 2 * 8 + line / 8 * 4 + line % 4;
  }

  FMLA_DEVICE uint4* token(int index) {
    return rows[row_of(index / 4 % 2, index / kLaneTokens * 4 + index % 4)];
  }
};

// A lane's tokens, against its query row.
class Scores {
 public:
  FMLA_DEVICE float operator[](int token) const { return sums_[token / 4][token % 4]; }

  // Adds 32 channels, of which `query` has those of this lane's quarter.
  template <class Element, class Keys>
  FMLA_DEVICE void add(const Keys& keys, int first_channel, uint4 query) {
#pragma unroll
    for (int product = 0; product < 2; ++product) {
      const uint4* const row = keys.rows[Keys::row_of(product, line_id())] + quarter_id();
      multiply<Element>(sums_[product], load_shared(row[first_channel / kPieceChannels]), query);
    }
  }

 private:
  Sums sums_[2] = {};
};

// kChannels channels of 16 query rows, in blocks of 128. Product c of a block gives channel c of
// each of its 16 pieces, so a lane ends up with four whole pieces.
template <class Element, int kChannels>
class Output {
 public:
  static constexpr int kBlockChannels = kLines * kPieceChannels;

  // Each lane reads one piece of its 8 tokens, and transposes them in registers.
  template <class Values>
  FMLA_DEVICE void add(const Values& values, int first_channel, uint4 weights) {
    const uint4* const own = values.rows[Values::row_of(0, 4 * quarter_id())] + line_id();
    constexpr int kRowPieces = sizeof(values.rows[0]) / sizeof(uint4);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Packed<uint32_t, 4> v[kLaneTokens];
#pragma unroll
      for (int t = 0; t < kLaneTokens; ++t) {
        const int row = Values::row_of(t / 4, t % 4);
        v[t] = bits_as<Packed<uint32_t, 4>>(
            load_shared(own[row * kRowPieces + first_channel / kPieceChannels + block * kLines]));
      }
#pragma unroll
      for (int c = 0; c < kPieceChannels; ++c) {
        const auto pair = [&](int t) {
          return (c % 2 ? high_halves : low_halves)(v[t][c / 2], v[t + 1][c / 2]);
        };
        multiply<Element>(sums_[block][c], {pair(0), pair(2), pair(4), pair(6)}, weights);
      }
    }
  }

  FMLA_DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < kBlocks * kPieceChannels; ++i) sums_[i / 8][i % 8] *= factor;
  }

  // Calls visit(first channel, its 8 numbers times `factor`) for each of this lane's pieces.
  template <class Visit>
  FMLA_DEVICE void for_each_piece(float factor, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      float piece[kPieceChannels];
#pragma unroll
      for (int c = 0; c < kPieceChannels; ++c) piece[c] = sums_[i / 4][c][i % 4] * factor;
      visit(i / 4 * kBlockChannels + (4 * quarter_id() + i % 4) * kPieceChannels, piece);
    }
  }

 private:
  static constexpr int kBlocks = kChannels / kBlockChannels;
  Sums sums_[kBlocks][kPieceChannels] = {};
};

}  // namespace fmla
