// Merges the pieces of split requests. It is bound by L2 latency, then bandwidth.
//
// A request in n pieces is merged by the n - 1 parts that continue it, so every part reads about
// one piece's worth whether the batch has one long request or hundreds. A warp takes a run of
// columns of one row; the more pieces there are, the more of its lanes go to pieces.
#include "common/softmax.cuh"

namespace fmla {
namespace {

constexpr int kWarps = 8;
constexpr int kRowVectors = kValueWidth / 4;

FMLA_DEVICE void add_scaled(float4& sum, float factor, float4 v) {
  sum = {sum.x + factor * v.x, sum.y + factor * v.y, sum.z + factor * v.z, sum.w + factor * v.w};
}

FMLA_DEVICE float4 scaled(float4 v, float factor) {
  return {v.x * factor, v.y * factor, v.z * factor, v.w * factor};
}

FMLA_DEVICE float4 vector_from_lane_xor(float4 v, int mask) {
  return {from_lane_xor(v.x, mask), from_lane_xor(v.y, mask), from_lane_xor(v.z, mask),
          from_lane_xor(v.w, mask)};
}

// Each lane has kPieces x kVectors 16-byte loads in flight.
template <class Element, int kPieces, int kVectors>
FMLA_DEVICE void merge(const Results& r, const SplitRecord& record) {
  const Place place = r.grid.place(blockIdx.x);
  const int rows = r.grid.rows_per_block, part_blocks = r.grid.blocks_per_part.value;
  const int first_block = blockIdx.x - (place.part - record.first_part) * part_blocks;

  int piece_lanes = 1;  // two lanes stay side by side, to read whole 32-byte sectors
  while (piece_lanes * kPieces < record.splits && piece_lanes < kWarpSize / 2) piece_lanes *= 2;
  const int column_lanes = kWarpSize / piece_lanes;
  const int runs_per_row = kRowVectors / (column_lanes * kVectors);
  const int first_piece = lane_id() / column_lanes;

  const int helpers = record.splits - 1, warp = blockIdx.y * kWarps + warp_id();
  for (int run = warp * helpers + place.part - record.first_part - 1; run < rows * runs_per_row;
       run += rows * helpers) {
    const int block_row = run / runs_per_row;
    const Row row = r.grid.row(place, record.request, block_row);
    if (!row.live) break;
    const int column = run % runs_per_row * column_lanes * kVectors + lane_id() % column_lanes;

    const float sink = element_or(r.options.sink, row.head, -kInfinity);
    RunningSoftmax softmax;
    float4 sums[kVectors] = {};
    for (int batch = 0; batch < record.splits; batch += piece_lanes * kPieces) {
      float lse[kPieces], highest = -kInfinity;
      float4 values[kPieces][kVectors];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int piece = batch + i * piece_lanes + first_piece;
        const bool exists = piece < record.splits;
        const int at =
            Partials::slot(first_block + piece * part_blocks, piece == 0) * rows + block_row;
        const float4* source = reinterpret_cast<const float4*>(r.partials.out) + at * kRowVectors;
        lse[i] = exists ? r.partials.lse[at] : -kInfinity;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          values[i][v] = exists ? source[column + v * column_lanes] : float4{};
        }
      }
#pragma unroll
      for (const float x : lse) highest = fmaxf(highest, x);
      for (int mask = column_lanes; mask < kWarpSize; mask *= 2) {
        highest = fmaxf(highest, from_lane_xor(highest, mask));
      }
      const float decay = softmax.raise(highest);
#pragma unroll
      for (float4& sum : sums) sum = scaled(sum, decay);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const float weight = softmax.admit(lse[i]);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) add_scaled(sums[v], weight, values[i][v]);
      }
    }
    for (int mask = column_lanes; mask < kWarpSize; mask *= 2) {
      softmax.sum += from_lane_xor(softmax.sum, mask);
#pragma unroll
      for (float4& sum : sums) add_scaled(sum, 1, vector_from_lane_xor(sum, mask));
    }

    if (first_piece > 0) continue;
    if (column == 0) softmax.store_statistics(r.q, row);
    uint2* const out = reinterpret_cast<uint2*>(row.in(r.q.out)) + column;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const float4 x = scaled(sums[v], softmax.normaliser(sink));
      out[v * column_lanes] = {Element::pack(x.x, x.y), Element::pack(x.z, x.w)};
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize, 3) combine_kernel(const Results r) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const SplitRecord record = r.partials.records[blockIdx.x];
  if (record.splits > 2) {
    merge<Element, 9, 1>(r, record);
  } else if (record.splits == 2) {
    merge<Element, 2, kRowVectors / kWarpSize>(r, record);
  }
}

}  // namespace

size_t scratch_bytes(int rows, int cache_heads, int parts) {
  const RowGrid grid(rows, 1, cache_heads);
  return Partials::bytes(size_t{1} * parts * grid.blocks_per_part.value, grid.rows_per_block);
}

void launch_combine(const Results& results, int blocks, Stream stream) {
  const LaunchShape shape{.grid = dim3(blocks, results.grid.rows_per_block / kWarps),
                          .threads = kWarps * kWarpSize};
  if (results.q.out_dtype == Dtype::kBfloat16) {
    launch<combine_kernel<Bfloat16>>(shape, results, stream);
  } else {
    launch<combine_kernel<Float16>>(shape, results, stream);
  }
}

}  // namespace fmla
