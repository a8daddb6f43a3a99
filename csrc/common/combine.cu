// Merges the pieces of split requests. It is bound by L2 latency, then bandwidth.
//
// A request in n pieces is merged by the n - 1 or n parts that begin in it, so every part reads
// about one piece's worth whether the batch has one long request or hundreds. A block takes a run
// of columns; the more pieces there are, the more of its threads go to pieces. At least 8 threads
// stay side by side: loads of less than a 128-byte line took twice as long.
//
// The main loop publishes its records early, so a block finds its work while that still runs.
//
// The order of a row's sums follows from its count of pieces alone, which batch invariance needs.
#include <algorithm>
#include <type_traits>

#include "common/items.cuh"
#include "common/pieces.cuh"
#include "common/softmax.cuh"

namespace fmla {
namespace {

constexpr int kUsualThreads = 256, kProcessorThreads = 512;
constexpr int kRowVectors = kValueWidth / 8;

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

// The pieces of a request of latent attention, as one block of the combine sees them.
template <class Element>
struct LatentPieces {
  using Stored = StoredFor<Element>;
  static constexpr int kThreads = kUsualThreads;
  const Results& r;
  SplitRecord record;
  Place place;

  explicit FMLA_DEVICE LatentPieces(const Results& results)
      : LatentPieces(results, load_early(results.partials.records[blockIdx.x]), blockIdx.x) {}

  FMLA_DEVICE LatentPieces(const Results& results, const SplitRecord& split, int block)
      : r(results), record(split), place(r.grid.place(block)) {}

  FMLA_DEVICE Helper helper() const {
    const int busy = record.busy_parts;
    return Helper{place.part - record.first_part - busy, record.splits - busy}.over_grid();
  }

  FMLA_DEVICE int rows() const { return r.grid.rows_per_block; }
  FMLA_DEVICE int row_vectors() const { return kRowVectors; }
  FMLA_DEVICE int row_of(uint32_t vector) const { return vector / kRowVectors; }

  FMLA_DEVICE Row row(int index) const {
    Row row = r.grid.row(place, record.request, index);
#ifndef __HIP__
    row.live &= index < rows();  // a run can be longer than Hopper's blocks of 8 rows
#endif
    return row;
  }

  FMLA_DEVICE const Vector<float>& sink() const { return r.options.sink; }

  FMLA_DEVICE void store_statistics(const RunningSoftmax& softmax, const Row& row) const {
    softmax.store_statistics(r.q, row);
  }

  FMLA_DEVICE int first_row(int piece) const {
    const int parts_on = record.first_part + piece - place.part;
    return Partials::slot(blockIdx.x + parts_on * r.grid.blocks_per_part.value, piece == 0) *
           rows();
  }

  FMLA_DEVICE const float* lse(uint32_t row) const { return r.partials.lse + row; }

  FMLA_DEVICE typename Stored::Address address(uint32_t row, uint32_t vector) const {
    const Partials& p = r.partials;
    if constexpr (std::is_same_v<Stored, Halves>) {
      return {settled(reinterpret_cast<const uint4*>(p.out) + (row * kRowVectors + vector)),
              p.units + (row * Partials::kRowUnits + p.unit_of(8 * vector))};
    } else {
      return {settled(reinterpret_cast<const Floats*>(p.out) + (row * kRowVectors + vector))};
    }
  }
};

// On Hopper, twice the blocks of half the size merge pieces of 64 rows sooner.
template <class Element>
struct WidePieces : LatentPieces<Element> {
  using LatentPieces<Element>::LatentPieces;
  static constexpr int kThreads = kUsualThreads / 2;
};

// Under a listing, every slot has a share of its request's merge. Slots lie as blocks do, with a
// piece's number in place of a part.
template <class Element>
struct ListedPieces : LatentPieces<Element> {
  int slot;
  Helper in_slot;

  FMLA_DEVICE int rank() const { return this->place.part - this->record.first_part; }

  FMLA_DEVICE Helper helper() const {
    return {in_slot.index * this->record.splits + rank(), in_slot.count * this->record.splits};
  }

  FMLA_DEVICE int first_row(int piece) const {
    return (slot + (piece - rank()) * this->r.grid.blocks_per_part.value) * this->rows();
  }
};

// Likewise those of an item of paged attention, whose values have any width.
template <class Element>
struct ItemPieces {
  using Stored = StoredFor<Element>;
  static constexpr int kThreads = kUsualThreads;
  const ItemResults& r;
  ItemRecord record;

  explicit FMLA_DEVICE ItemPieces(const ItemResults& results)
      : r(results), record(load_early(r.records[blockIdx.x])) {}

  FMLA_DEVICE Helper helper() const {
    if (r.cutting.most) return Helper{0, 1}.over_grid();
    return Helper{static_cast<int>(blockIdx.x) - record.first_part - 1, record.splits - 1}
        .over_grid();
  }

  FMLA_DEVICE int rows() const { return record.item.indices(); }
  FMLA_DEVICE int row_vectors() const { return r.row_vectors.value; }
  FMLA_DEVICE int row_of(uint32_t vector) const { return r.row_vectors.quotient(vector); }
  FMLA_DEVICE Row row(int index) const { return record.item.row(r.group, index); }
  FMLA_DEVICE const Vector<float>& sink() const { return r.sink; }

  FMLA_DEVICE void store_statistics(const RunningSoftmax& softmax, const Row& row) const {
    r.store_statistics(softmax, row);
  }

  FMLA_DEVICE int first_row(int piece) const {
    const int at = record.first_part + piece;
    return (r.cutting.most ? at : Partials::slot(at, piece == 0)) * r.slot_rows;
  }

  FMLA_DEVICE const float* lse(uint32_t row) const { return r.piece_lse + row; }

  FMLA_DEVICE typename Stored::Address address(uint32_t row, uint32_t vector) const {
    const uint32_t at = row * row_vectors() + vector;
    if constexpr (std::is_same_v<Stored, Halves>) {
      return {settled(reinterpret_cast<const uint4*>(r.pieces) + at), r.piece_units + row};
    } else {
      return {settled(reinterpret_cast<const Floats*>(r.pieces) + at)};
    }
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

// The next kernel waits only for this one, which may have had nothing to merge.
FMLA_DEVICE void end_after_previous_kernel() {
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

template <class Element, class Pieces, class Arguments>
__global__ void __launch_bounds__(Pieces::kThreads, kProcessorThreads / Pieces::kThreads)
    combine_kernel(const Arguments results) {
  let_next_kernel_start();
  const Pieces from(results);
  if (from.record.splits > 2) {
    merge<Element, Pieces::Stored::kInFlight, 1>(from);
  } else if (from.record.splits == 2) {
    merge<Element, 2, Pieces::Stored::kInFlightOfTwo>(from);
  }
  end_after_previous_kernel();
}

struct ListedResults {
  Results results;
  Listing listing;
};

// How many slots are in use only the device knows, so a few blocks take turns at them.
template <class Element>
__global__ void __launch_bounds__(kUsualThreads, 2)
    listed_combine_kernel(const ListedResults args) {
  let_next_kernel_start();
  using Stored = typename ListedPieces<Element>::Stored;
  const Divisor& blocks = args.results.grid.blocks_per_part;
  const int halved = args.results.grid.rows_per_block > 32;  // two turns to a slot
  const int turns = load_early(*args.listing.count) * blocks.value << halved;
  for (int turn = blockIdx.x; turn < turns; turn += gridDim.x) {
    const int slot = turn >> halved;
    const ListedPieces<Element> from{
        {args.results, load_early(args.listing.records[blocks.quotient(slot)]), slot},
        slot,
        {turn & halved, 1 << halved}};
    if (from.record.splits > 4) {
      merge<Element, std::min(Stored::kInFlight, 8), 1>(from);  // as registers allow
    } else if (from.record.splits > 2) {
      merge<Element, 4, Stored::kInFlightOfTwo / 2>(from);
    } else if (from.record.splits == 2) {
      merge<Element, 2, Stored::kInFlightOfTwo>(from);
    }
  }
  end_after_previous_kernel();
}

template <class Pieces, class Element>
void launch_pieces(const Results& results, int blocks, int threads_each, Stream stream) {
  launch<combine_kernel<Element, Pieces, Results>>(
      {.grid = dim3(blocks, threads_each / Pieces::kThreads), .threads = Pieces::kThreads}, results,
      stream);
}

template <class Element>
void launch_latent(const Results& results, const Sharing& sharing, Stream stream) {
  const int rows = results.grid.rows_per_block;
  const int blocks = sharing.parts * results.grid.blocks_per_part.value;
#ifndef __HIP__
  if (rows == 64)
    return launch_pieces<WidePieces<Element>, Element>(results, blocks, kProcessorThreads, stream);
#endif
  // Many pieces of few rows have helpers to spare, and idle blocks delay the others.
  const bool spare = rows <= 16 && sharing.parts / 8 >= sharing.requests;
  launch_pieces<LatentPieces<Element>, Element>(results, blocks,
                                                spare ? kUsualThreads : kProcessorThreads, stream);
}

}  // namespace

size_t scratch_bytes(int rows, int cache_heads, int parts) {
  const RowGrid grid(rows, 1, cache_heads);
  return Partials::bytes(size_t{1} * parts * grid.blocks_per_part.value, grid.rows_per_block);
}

size_t cutting_scratch_bytes(int rows, int cache_heads, const Sharing& sharing) {
  return Listing::bytes(sharing, RowGrid(rows, 1, cache_heads));
}

void launch_combine(const Results& results, const Listing& listing, int blocks, Stream stream) {
  // Two to a processor. An odd count spreads the slots that have most to do.
  const LaunchShape shape{.grid = dim3(2 * blocks - 1), .threads = kUsualThreads};
  if (results.q.out_dtype == Dtype::kBfloat16) {
    launch<listed_combine_kernel<Bfloat16>>(shape, ListedResults{results, listing}, stream);
  } else {
    launch<listed_combine_kernel<Float16>>(shape, ListedResults{results, listing}, stream);
  }
}

void launch_combine(const Results& results, const Sharing& sharing, Stream stream) {
  if (results.q.out_dtype == Dtype::kBfloat16)
    return launch_latent<Bfloat16>(results, sharing, stream);
  launch_latent<Float16>(results, sharing, stream);
}

void launch_combine(const ItemResults& results, bool busy, Stream stream) {
  const int vectors = results.slot_rows * results.row_vectors.value;
  int runs = (vectors - 1) / (kUsualThreads * Floats::kInFlightOfTwo) + 1;
  if (busy) runs = std::min(runs, 2);  // more would start in waves, and delay the next kernel
  if (results.cutting.most) runs = (results.parts - 1) / results.record_count + 1;
  const LaunchShape shape{.grid = dim3(results.record_count, runs), .threads = kUsualThreads};
  if (results.q.out_dtype == Dtype::kBfloat16) {
    launch<combine_kernel<Bfloat16, ItemPieces<Bfloat16>, ItemResults>>(shape, results, stream);
  } else {
    launch<combine_kernel<Float16, ItemPieces<Float16>, ItemResults>>(shape, results, stream);
  }
}

}  // namespace fmla
