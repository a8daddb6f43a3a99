// S^T = K Q^T. A warp sums a quarter of the channels for half of the tile, and keeps that quarter
// of the queries in registers. Scales go on the float32 sums, so scores are exact.
//
// A lane has 16 consecutive channels of each chunk, of the 4 consecutive tokens of its quad.
#pragma once

#include "sparse/lockstep/block.cuh"

namespace fmla::lockstep {

template <class Shape>
class Scores {
 public:
  explicit FMLA_DEVICE Scores(int warp)
      : quarter_(warp % kQuarters), first_token_(warp / kQuarters * 32 + quad() * kTokens) {}

  FMLA_DEVICE void load_queries(const Queries& q, const Heads& heads) {
    const uint16_t *nope[kRowBlocks], *rope[kRowBlocks];
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      const Row row =
          heads.row(min(8 * block + quad(), heads.count - heads.first - 1));  // padding repeats one
      nope[block] = static_cast<const uint16_t*>(q.nope.data) + row.offset(q.nope) +
                    quarter_ * 128 + in_quad() * 16;
      rope[block] = static_cast<const uint16_t*>(q.rope.data) + row.offset(q.rope) + quarter_ * 16 +
                    in_quad() * 4;
    }
    wait_for_previous_kernel();
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto* const source = reinterpret_cast<const uint4*>(nope[block] + i / 2 * 64) + i % 2;
        q_[block][i] = __ldca(source);
      }
      if (!kRopeIsValue) rope_[block] = __ldca(reinterpret_cast<const uint2*>(rope[block]));
    }
    sync_warp();  // or some loads would be put off until others have been used
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block)
      Shape::kBfloat16 ? narrow_range(block) : split_rope(block);
  }

  FMLA_DEVICE void compute(const StagedTile& tile, Handed<Shape>& handed) const {
    Sums codes = {}, rope = {};
    add_codes(codes, tile, 0);
    if constexpr (!kRopeIsValue) {
      add_codes(codes, tile, 1);
      apply_scale(codes, tile, quarter_);
      add_share_of_rope(rope, tile);
    } else if (apply_scale(codes, tile, 2 * quarter_); has_rope_chunk()) {
      add_rope_chunk(rope, tile);
    } else {
      Sums second = {};
      add_codes(second, tile, 1);
      apply_scale(second, tile, 2 * quarter_ + 1);
      for_each([&](int block, int e, int j) { at(codes, block, e, j) += at(second, block, e, j); });
    }
    float4 totals[kRowBlocks][2];
    for_each([&](int block, int e, int j) {
      (&totals[block][e].x)[j] =
          at(codes, block, e, j) * (Shape::kBfloat16 ? units_[block][e] : 1) +
          at(rope, block, e, j);
    });
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      handed.scores[quarter_][i / 2 * 8 + 2 * in_quad() + i % 2][first_token_ / kTokens] =
          totals[i / 2][i % 2];
    }
  }

 private:
  using Storage = typename Shape::Storage;
  static constexpr int kRowBlocks = Shape::kRowBlocks, kTokens = 4;
  static constexpr bool kRopeIsValue = Shape::kRopeIsValue;
  using Sums = float[kTokens / 2][kRowBlocks][4];

  // Of row 2 * in_quad() + e of a block, and this lane's token j.
  static FMLA_DEVICE float& at(Sums& sums, int block, int e, int j) {
    return sums[j / 2][block][j % 2 * 2 + e];
  }

  template <class Visit>
  static FMLA_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks * kTokens; ++i)
      visit(i / (2 * kTokens), i / kTokens % 2, i % kTokens);
  }

  // Where RoPE is a value too, it is the last quarter's second chunk. Otherwise all share it.
  FMLA_DEVICE bool has_rope_chunk() const { return kRopeIsValue && quarter_ == kQuarters - 1; }

  static FMLA_DEVICE uint2 half_of(uint4 v, int half) {
    return half ? uint2{v.z, v.w} : uint2{v.x, v.y};
  }

  // Bfloat16 queries meet codes as float16, in a unit that each row has for this quarter.
  FMLA_DEVICE void narrow_range(int block) {
    uint32_t largest = 0;
#pragma unroll
    for (const uint4& v : q_[block]) largest = largest_pair(largest, v);
    for (int mask = 1; mask < 4; mask *= 2)
      largest = Bfloat16::larger(largest, from_lane_xor(largest, mask));
    const int unit = unit_exponent(exponent_above_pair(largest));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < 2 || !has_rope_chunk()) q_[block][i] = to_float16(q_[block][i], power_of_two(-unit));
    }
    for (int e = 0; e < 2; ++e)
      units_[block][e] = from_lane(power_of_two(unit), 8 * in_quad() + 4 * e);
  }

  // Float16 queries meet RoPE as two bfloat16 terms.
  FMLA_DEVICE void split_rope(int block) {
    if constexpr (!kRopeIsValue) {
      const uint2 v = rope_[block];
      rest_[block][0] = {rest_of_float16(v.x), rest_of_float16(v.y)};
      rope_[block] = {round_to_bfloat16(v.x), round_to_bfloat16(v.y)};
    } else if (has_rope_chunk()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rest_[block][i] = each_word(q_[block][2 + i], rest_of_float16);
        q_[block][2 + i] = each_word(q_[block][2 + i], round_to_bfloat16);
      }
    }
  }

  template <class T>
  FMLA_DEVICE T read(const StagedTile& tile, int j, int byte) const {
    return *reinterpret_cast<const T*>(tile.rows[first_token_ + j] + byte);
  }

  // `keys(j)` and `queries(block)` each give this lane's four channels.
  template <class Number, class Keys, class Queries>
  static FMLA_DEVICE void add_step(Sums& sums, Keys keys, Queries queries) {
#pragma unroll
    for (int pair = 0; pair < kTokens / 2; ++pair) {
      const uint2 first = keys(2 * pair), second = keys(2 * pair + 1);
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        multiply_in_warp<Number>(sums[pair][block], {first.x, second.x, first.y, second.y},
                                 queries(block));
      }
    }
  }

  FMLA_DEVICE void add_codes(Sums& sums, const StagedTile& tile, int chunk) const {
    uint4 codes[kTokens];
#pragma unroll
    for (int j = 0; j < kTokens; ++j)
      codes[j] = read<uint4>(tile, j, quarter_ * 128 + chunk * 64 + in_quad() * 16);
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      add_step<Float16>(
          sums, [&](int j) { return E4m3::widen((&codes[j].x)[step]); },
          [&](int block) { return half_of(q_[block][2 * chunk + step / 2], step % 2); });
    }
  }

  FMLA_DEVICE void apply_scale(Sums& sums, const StagedTile& tile, int index) const {
    for_each([&](int block, int e, int j) {
      at(sums, block, e, j) *= Storage::scale(tile.rows[first_token_ + j], index);
    });
  }

  template <class Keys, class Queries>
  FMLA_DEVICE void add_rope_step(Sums& sums, int step, Keys keys, Queries queries) const {
    add_step<Bfloat16>(sums, keys, queries);
    if constexpr (!Shape::kBfloat16) {
      add_step<Bfloat16>(sums, keys,
                         [&](int block) { return half_of(rest_[block][step / 2], step % 2); });
    }
  }

  FMLA_DEVICE void add_share_of_rope(Sums& sums, const StagedTile& tile) const {
    add_rope_step(
        sums, 0,
        [&](int j) {
          return read<uint2>(tile, j, Storage::kRopeAt + quarter_ * 32 + in_quad() * 8);
        },
        [&](int block) { return rope_[block]; });
  }

  FMLA_DEVICE void add_rope_chunk(Sums& sums, const StagedTile& tile) const {
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      const int byte = Storage::kRopeAt + in_quad() * 32 + step / 2 * 16;
      add_rope_step(
          sums, step, [&](int j) { return half_of(read<uint4>(tile, j, byte), step % 2); },
          [&](int block) { return half_of(q_[block][2 + step / 2], step % 2); });
    }
  }

  const int quarter_, first_token_;
  uint4 q_[kRowBlocks][4];  // of row quad() of each block
  uint2 rope_[kRowBlocks];
  uint4 rest_[kRowBlocks][2];
  float units_[kRowBlocks][2];  // of the rows of this lane's sums
};

}  // namespace fmla::lockstep
