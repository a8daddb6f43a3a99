// Merges the pieces of split requests. It is bound by L2 latency, then bandwidth.
//
// A request in n pieces is merged by the n - 1 parts that continue it, so every part reads about
// one piece's worth whether the batch has one long request or hundreds. A block takes a run of
// columns; the more pieces there are, the more of its threads go to pieces. At least 8 threads
// stay side by side: loads of less than a 128-byte line took twice as long.
#include "common/softmax.cuh"

namespace fmla {
namespace {

constexpr int kThreads = 256, kMostWays = kThreads / 8;
constexpr int kRowsPerBlock = 16;  // the grid has a block for so many rows of the main loop's
constexpr int kRowVectors = kValueWidth / 8;

// Eight channels of a piece, for an output of this type.
template <class Element>
struct Stored;

template <>
struct Stored<Bfloat16> {
  static constexpr int kInFlight = 8, kInFlightOfTwo = 4;
  uint4 pairs;
  float unit;

  static FMLA_DEVICE Stored load(const Partials& p, int row, int vector) {
    return {reinterpret_cast<const uint4*>(p.out)[row * kRowVectors + vector],
            p.units[row * Partials::kRowUnits + Partials::unit_of(8 * vector)]};
  }

  FMLA_DEVICE void add_to(float (&sums)[8], float weight) const {
    const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = Float16::unpack(words[i]);
      sums[2 * i] += weight * unit * x.x, sums[2 * i + 1] += weight * unit * x.y;
    }
  }
};

template <>
struct alignas(16) Stored<Float16> {
  static constexpr int kInFlight = 4, kInFlightOfTwo = 2;
  float values[8];

  static FMLA_DEVICE Stored load(const Partials& p, int row, int vector) {
    return reinterpret_cast<const Stored*>(p.out)[row * kRowVectors + vector];
  }

  FMLA_DEVICE void add_to(float (&sums)[8], float weight) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += weight * values[i];
  }
};

template <int kVectors, class Visit>
FMLA_DEVICE void for_each(float (&sums)[kVectors][8], Visit visit) {
#pragma unroll
  for (int i = 0; i < 8 * kVectors; ++i) visit(sums[i / 8][i % 8]);
}

// Folds the threads that are `columns` apart into the first `columns`, by halves.
FMLA_DEVICE void fold_ways(int columns, RunningSoftmax& softmax, float (&sums)[8]) {
  __shared__ float posted[10][kThreads];
  for (int half = kThreads / 2; half >= columns; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) {
#pragma unroll
      for (int i = 0; i < 8; ++i) posted[i][threadIdx.x] = sums[i];
      posted[8][threadIdx.x] = softmax.max, posted[9][threadIdx.x] = softmax.sum;
    }
    __syncthreads();
    if (threadIdx.x >= half) continue;
    const int other = threadIdx.x + half;
    const float decay = softmax.raise(posted[8][other]);
    const float weight = softmax.weight_of(posted[8][other]);
    softmax.sum += weight * posted[9][other];
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = decay * sums[i] + weight * posted[i][other];
  }
  if (columns < kThreads) __syncthreads();
}

// Each thread has kPieces x kVectors loads in flight. With several vectors, that is all the pieces.
template <class Element, int kPieces, int kVectors>
FMLA_DEVICE void merge(const Results& r, const SplitRecord& record) {
  const Place place = r.grid.place(blockIdx.x);
  const int rows = r.grid.rows_per_block, part_blocks = r.grid.blocks_per_part.value;
  const int first_block = blockIdx.x - (place.part - record.first_part) * part_blocks;

  // Threads are [way, column], and a way takes every so many pieces.
  int way_bits = 0;
  while (kPieces << way_bits < record.splits && 1 << way_bits < kMostWays) ++way_bits;
  const int ways = 1 << way_bits, columns = kThreads >> way_bits;
  const int way = (threadIdx.x << way_bits) / kThreads;

  const int helpers = record.splits - 1;
  constexpr int kRowColumns = kRowVectors / kVectors;
  for (int run = blockIdx.y * helpers + place.part - record.first_part - 1;
       run * columns < rows * kRowColumns; run += gridDim.y * helpers) {
    const uint32_t item = run * columns + (threadIdx.x & (columns - 1));
    const int block_row = item / kRowColumns, column = item % kRowColumns;
    const Row row = r.grid.row(place, record.request, block_row);
    const int pieces = row.live ? record.splits : 0;
    const float sink = row.live ? element_or(r.options.sink, row.head, -kInfinity) : 0;
    RunningSoftmax softmax;
    float sums[kVectors][8] = {};
    for (int batch = 0; batch < pieces; batch += ways * kPieces) {
      float lse[kPieces], highest = -kInfinity;
      Stored<Element> values[kPieces][kVectors];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int piece = batch + i * ways + way;
        const bool exists = piece < pieces;
        const int at =
            Partials::slot(first_block + piece * part_blocks, piece == 0) * rows + block_row;
        lse[i] = exists ? r.partials.lse[at] : -kInfinity;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          values[i][v] = exists ? Stored<Element>::load(r.partials, at, column + v * kRowColumns)
                                : Stored<Element>{};
        }
      }
#pragma unroll
      for (const float x : lse) highest = fmaxf(highest, x);
      const float decay = softmax.raise(highest);
      for_each(sums, [&](float& sum) { sum *= decay; });
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const float weight = softmax.admit(lse[i]);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) values[i][v].add_to(sums[v], weight);
      }
    }
    if constexpr (kVectors == 1) fold_ways(columns, softmax, sums[0]);

    if (way > 0 || !row.live) continue;
    if (column == 0) softmax.store_statistics(r.q, row);
    for_each(sums, [&](float& sum) { sum *= softmax.normaliser(sink); });
    uint4* const out = reinterpret_cast<uint4*>(row.in(r.q.out)) + column;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) out[v * kRowColumns] = pack_8<Element>(sums[v]);
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads, 2) combine_kernel(const Results r) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const SplitRecord record = r.partials.records[blockIdx.x];
  if (record.splits > 2) {
    merge<Element, Stored<Element>::kInFlight, 1>(r, record);
  } else if (record.splits == 2) {
    merge<Element, 2, Stored<Element>::kInFlightOfTwo>(r, record);
  }
}

}  // namespace

size_t scratch_bytes(int rows, int cache_heads, int parts) {
  const RowGrid grid(rows, 1, cache_heads);
  return Partials::bytes(size_t{1} * parts * grid.blocks_per_part.value, grid.rows_per_block);
}

void launch_combine(const Results& results, int blocks, Stream stream) {
  const LaunchShape shape{.grid = dim3(blocks, results.grid.rows_per_block / kRowsPerBlock),
                          .threads = kThreads};
  if (results.q.out_dtype == Dtype::kBfloat16) {
    launch<combine_kernel<Bfloat16>>(shape, results, stream);
  } else {
    launch<combine_kernel<Float16>>(shape, results, stream);
  }
}

}  // namespace fmla
