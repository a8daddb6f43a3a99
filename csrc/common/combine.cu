// Merges the pieces of split requests. It is bound by L2 latency, then bandwidth.
//
// A request in n pieces is merged by the n - 1 parts that continue it, so every part reads about
// one piece's worth whether the batch has one long request or hundreds. A warp takes a run of
// columns of one row; the more pieces there are, the more of its lanes go to pieces.
#include "common/softmax.cuh"

namespace fmla {
namespace {

constexpr int kWarps = 8;
constexpr int kRowsPerWarp = 2;  // of a block of the main loop
constexpr int kRowVectors = kValueWidth / 8;

// Eight channels of a piece, for an output of this type.
template <class Element>
struct Stored;

template <>
struct Stored<Bfloat16> {
  static constexpr int kInFlight = 5, kInFlightOfTwo = 4;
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
  static constexpr int kInFlight = 3, kInFlightOfTwo = 2;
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

// Each lane has kPieces x kVectors loads in flight.
template <class Element, int kPieces, int kVectors>
FMLA_DEVICE void merge(const Results& r, const SplitRecord& record) {
  const Place place = r.grid.place(blockIdx.x);
  const int rows = r.grid.rows_per_block, part_blocks = r.grid.blocks_per_part.value;
  const int first_block = blockIdx.x - (place.part - record.first_part) * part_blocks;

  // Lanes are [piece, column]. Powers of two, by their exponents.
  int piece_bits = 0;
  while (kPieces << piece_bits < record.splits && 1 << piece_bits < kWarpSize) ++piece_bits;
  const int piece_lanes = 1 << piece_bits, column_lanes = kWarpSize >> piece_bits;
  const int first_piece = (lane_id() << piece_bits) / kWarpSize;

  const int helpers = record.splits - 1, warp = blockIdx.y * kWarps + warp_id();
  constexpr int kColumns = kRowVectors / kVectors;
  for (int run = warp * helpers + place.part - record.first_part - 1;
       run * column_lanes < rows * kColumns; run += rows / kRowsPerWarp * helpers) {
    const uint32_t item = run * column_lanes + (lane_id() & (column_lanes - 1));
    const int block_row = item / kColumns, column = item % kColumns;
    // Where lanes exchange pieces, the whole warp is in one row.
    const Row row = r.grid.row(place, record.request, block_row);
    if (!row.live) break;

    const float sink = element_or(r.options.sink, row.head, -kInfinity);
    RunningSoftmax softmax;
    float sums[kVectors][8] = {};
    for (int batch = 0; batch < record.splits; batch += piece_lanes * kPieces) {
      float lse[kPieces], highest = -kInfinity;
      Stored<Element> values[kPieces][kVectors];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int piece = batch + i * piece_lanes + first_piece;
        const bool exists = piece < record.splits;
        const int at =
            Partials::slot(first_block + piece * part_blocks, piece == 0) * rows + block_row;
        lse[i] = exists ? r.partials.lse[at] : -kInfinity;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          values[i][v] = exists ? Stored<Element>::load(r.partials, at, column + v * kColumns)
                                : Stored<Element>{};
        }
      }
#pragma unroll
      for (const float x : lse) highest = fmaxf(highest, x);
      for (int mask = column_lanes; mask < kWarpSize; mask *= 2) {
        highest = fmaxf(highest, from_lane_xor(highest, mask));
      }
      const float decay = softmax.raise(highest);
      for_each(sums, [&](float& sum) { sum *= decay; });
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const float weight = softmax.admit(lse[i]);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) values[i][v].add_to(sums[v], weight);
      }
    }
    for (int mask = column_lanes; mask < kWarpSize; mask *= 2) {
      softmax.sum += from_lane_xor(softmax.sum, mask);
      for_each(sums, [&](float& sum) { sum += from_lane_xor(sum, mask); });
    }

    if (first_piece > 0) continue;
    if (column == 0) softmax.store_statistics(r.q, row);
    for_each(sums, [&](float& sum) { sum *= softmax.normaliser(sink); });
    uint4* const out = reinterpret_cast<uint4*>(row.in(r.q.out)) + column;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) out[v * kColumns] = pack_8<Element>(sums[v]);
  }
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2) combine_kernel(const Results r) {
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
  const LaunchShape shape{
      .grid = dim3(blocks, results.grid.rows_per_block / (kWarps * kRowsPerWarp)),
      .threads = kWarps * kWarpSize};
  if (results.q.out_dtype == Dtype::kBfloat16) {
    launch<combine_kernel<Bfloat16>>(shape, results, stream);
  } else {
    launch<combine_kernel<Float16>>(shape, results, stream);
  }
}

}  // namespace fmla
