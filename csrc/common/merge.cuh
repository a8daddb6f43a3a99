// How some blocks merge the pieces of one split request, wherever those lie.
//
// A block takes a run of columns; the more pieces there are, the more of its threads go to pieces.
// At least 8 threads stay side by side: loads of less than a 128-byte line took twice as long.
//
// The order of a row's sums follows from its count of pieces alone, which batch invariance needs.
#pragma once

#include <type_traits>

#include "common/softmax.cuh"

namespace fmla {

// Eight channels of a piece, as float16 numbers times a unit.
struct Halves {
  static constexpr int kInFlight = 9, kInFlightOfTwo = 4;
  uint4 pairs;
  float unit;

  struct Address {
    const uint4* pairs;
    const float* unit;

    FMLA_DEVICE Halves load() const { return {*pairs, *unit}; }
  };

  FMLA_DEVICE void add_to(float (&sums)[8], float weight) const {
    const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = Float16::unpack(words[i]);
      sums[2 * i] += weight * unit * x.x, sums[2 * i + 1] += weight * unit * x.y;
    }
  }
};

struct alignas(16) Floats {
  static constexpr int kInFlight = 4, kInFlightOfTwo = 2;
  float values[8];

  struct Address {
    const Floats* values;

    FMLA_DEVICE Floats load() const { return *values; }
  };

  FMLA_DEVICE void add_to(float (&sums)[8], float weight) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += weight * values[i];
  }
};

template <class Element>
using StoredFor = std::conditional_t<std::is_same_v<Element, Bfloat16>, Halves, Floats>;

// Which of the blocks that share a merge this is.
struct Helper {
  int index, count;

  // From a place among those of the grid's first axis.
  FMLA_DEVICE Helper over_grid() const {
    return {static_cast<int>(blockIdx.y) * count + index, static_cast<int>(gridDim.y) * count};
  }
};

template <int kVectors, class Visit>
FMLA_DEVICE void for_each(float (&sums)[kVectors][8], Visit visit) {
#pragma unroll
  for (int i = 0; i < 8 * kVectors; ++i) visit(sums[i / 8][i % 8]);
}

// Adds up the lanes that are `columns` apart.
FMLA_DEVICE void fold_lanes(int columns, RunningSoftmax& softmax, float (&sums)[8]) {
  float highest = softmax.max;
  for (int mask = columns; mask < kWarpSize; mask *= 2) {
    highest = fmaxf(highest, from_lane_xor(highest, mask));
  }
  const float decay = softmax.raise(highest);
#pragma unroll
  for (float& sum : sums) sum *= decay;
  for (int mask = columns; mask < kWarpSize; mask *= 2) {
    softmax.sum += from_lane_xor(softmax.sum, mask);
#pragma unroll
    for (float& sum : sums) sum += from_lane_xor(sum, mask);
  }
}

// What the threads of a block have summed. A count known in advance puts all loads in flight.
template <int kThreads>
struct Posted {
  float4 sums[2][kThreads];
  float2 statistics[kThreads];

  template <int kOthers>
  FMLA_DEVICE void add_to(RunningSoftmax& softmax, float (&own)[8]) const {
    const auto other = [&](int k) { return threadIdx.x + (k + 1) * (kThreads / (kOthers + 1)); };
    float2 theirs[kOthers];
    float highest = -kInfinity;
#pragma unroll
    for (int k = 0; k < kOthers; ++k) {
      theirs[k] = statistics[other(k)];
      highest = fmaxf(highest, theirs[k].x);
    }
    const float decay = softmax.raise(highest);
#pragma unroll
    for (float& sum : own) sum *= decay;
#pragma unroll
    for (int k = 0; k < kOthers; ++k) {
      const float weight = softmax.weight_of(theirs[k].x);
      const float4 a = sums[0][other(k)], b = sums[1][other(k)];
      softmax.sum += weight * theirs[k].y;
      Floats{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}}.add_to(own, weight);
    }
  }
};

// Folds the threads that are `columns` apart into the first `columns`.
template <int kThreads>
FMLA_DEVICE void fold_ways(int columns, bool again, RunningSoftmax& softmax, float (&sums)[8]) {
  __shared__ Posted<kThreads> posted;
  if (columns == kThreads) return;
  if (columns < kWarpSize) fold_lanes(columns, softmax, sums);
  if (again) __syncthreads();  // the last run's have been read
  posted.sums[0][threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
  posted.sums[1][threadIdx.x] = {sums[4], sums[5], sums[6], sums[7]};
  posted.statistics[threadIdx.x] = {softmax.max, softmax.sum};
  __syncthreads();
  if (threadIdx.x >= columns) return;
  if (columns <= kWarpSize) return posted.template add_to<kThreads / kWarpSize - 1>(softmax, sums);
  if (columns == kThreads / 2) return posted.template add_to<1>(softmax, sums);
  posted.template add_to<3>(softmax, sums);
}

// One thread's pieces: `way`, and every `ways`-th after it. It has kPieces x kVectors loads in
// flight. Ways that have fewer pieces load the last one again, so that there is only one branch.
template <int kPieces, int kVectors, class Pieces>
FMLA_DEVICE void add_pieces(const Pieces& from, int block_row, int column, int way, int ways,
                            RunningSoftmax& softmax, float (&sums)[kVectors][8]) {
  constexpr int kFew = 5;
  const int pieces = from.record.splits, row_columns = from.row_vectors() / kVectors;
  const uint32_t step = from.first_row(2) - from.first_row(1);
  const uint32_t origin = from.first_row(1) - step + block_row;  // of all pieces but the first
  const uint32_t first = from.first_row(0) + block_row;
#pragma unroll 1
  for (int batch = 0; batch < pieces; batch += ways * kPieces) {
    const auto is_over = [&](int i) { return i == kFew && batch + i * ways >= pieces; };
    const float* lse_addresses[kPieces];
    typename Pieces::Stored::Address addresses[kPieces][kVectors];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int piece = min(batch + i * ways + way, pieces - 1);
      const uint32_t at = i == 0 && piece == 0 ? first : origin + piece * step;
      lse_addresses[i] = from.lse(at);
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        addresses[i][v] = from.address(at, column + v * row_columns);
    }
    wait_for_previous_kernel_only_now();
    float lse[kPieces], highest = -kInfinity;
    typename Pieces::Stored values[kPieces][kVectors];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (is_over(i)) break;
      lse[i] = *lse_addresses[i];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) values[i][v] = addresses[i][v].load();
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (batch + i * ways + way >= pieces) lse[i] = -kInfinity;
      highest = fmaxf(highest, lse[i]);
    }
    const float decay = softmax.raise(highest);
    for_each(sums, [&](float& sum) { sum *= decay; });
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (is_over(i)) break;
      const float weight = softmax.admit(lse[i]);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) values[i][v].add_to(sums[v], weight);
    }
  }
}

// With several vectors to a thread, kPieces is all the pieces.
template <class Element, int kPieces, int kVectors, class Pieces>
FMLA_DEVICE void merge(const Pieces& from) {
  constexpr int kThreads = Pieces::kThreads, kMostWays = kThreads / 8;
  const Helper helper = from.helper();
  const int pieces = from.record.splits, row_columns = from.row_vectors() / kVectors;
  const int all_columns = from.rows() * row_columns;

  // Threads are [way, column], and a way takes every so many pieces.
  int way_bits = 0;
  if constexpr (kVectors == 1) {
    while (1 << way_bits < kMostWays && kPieces << way_bits < pieces) ++way_bits;
  }
  const int columns = kThreads >> way_bits, way = (threadIdx.x << way_bits) / kThreads;

  for (int run = helper.index; run * columns < all_columns; run += helper.count) {
    const uint32_t item = run * columns + (threadIdx.x & (columns - 1));
    const int block_row = from.row_of(item * kVectors), column = item - block_row * row_columns;
    const Row row = from.row(block_row);
    uint4* const out = settled(reinterpret_cast<uint4*>(row.in(from.r.q.out)) + column);
    RunningSoftmax softmax;
    float sums[kVectors][8] = {};
    if (row.live) add_pieces<kPieces>(from, block_row, column, way, 1 << way_bits, softmax, sums);
    const float sink = row.live ? element_or(from.sink(), row.head, -kInfinity) : 0;
    if constexpr (kVectors == 1) fold_ways<kThreads>(columns, run > helper.index, softmax, sums[0]);

    if (way > 0 || !row.live) continue;
    const float normaliser = softmax.normaliser(sink);
    for_each(sums, [&](float& sum) { sum *= normaliser; });
#pragma unroll
    for (int v = 0; v < kVectors; ++v) out[v * row_columns] = pack_8<Element>(sums[v]);
    if (column == 0) from.store_statistics(softmax, row);
  }
}

}  // namespace fmla
