// The kernels that merge the pieces of split requests. They are bound by L2 latency and by their
// own instructions, then by bandwidth.
//
// A request in n pieces is merged by the n - 1 or n parts that begin in it, so every part reads
// about one piece's worth whether the batch has one long request or hundreds.
//
// The main loop publishes its records early, so a block finds its work while that still runs.
#include <algorithm>
#include <type_traits>

#include "common/items.cuh"
#include "common/merge.cuh"
#include "common/pieces.cuh"

namespace fmla {
namespace {

constexpr int kUsualThreads = 256, kProcessorThreads = 512;
constexpr int kRowVectors = kValueWidth / 8;

// The pieces of a request of latent attention, as one block of the combine sees them.
template <class Element>
struct LatentPieces {
  using Stored = StoredFor<Element>;
  static constexpr int kThreads = kUsualThreads, kFew = 2;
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
    row.live &= index < rows();  // a run can be longer than a block of 8 rows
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
  static constexpr int kThreads = kUsualThreads, kFew = 2;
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

// The few blocks that merge a large item in three or four pieces would each take several turns.
struct LargeItemPieces : ItemPieces<Bfloat16> {
  using ItemPieces::ItemPieces;
  static constexpr int kFew = 4;
};

// The fewer pieces there are, the more vectors of each a thread takes at once.
template <class Element, int kInFlight, int kFew, class Pieces>
FMLA_DEVICE void merge_by_count(const Pieces& from) {
  constexpr int kOfTwo = Pieces::Stored::kInFlightOfTwo;
  if (from.record.splits > kFew) {
    merge<Element, kInFlight, 1>(from);
  } else if (from.record.splits > 2) {
    merge<Element, kFew, kOfTwo * 2 / kFew>(from);
  } else if (from.record.splits == 2) {
    merge<Element, 2, kOfTwo>(from);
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
  merge_by_count<Element, Pieces::Stored::kInFlight, Pieces::kFew>(from);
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
    merge_by_count<Element, std::min(Stored::kInFlight, 8), 4>(from);  // as registers allow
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
  const bool large = busy && runs > 2;
  if (large) runs = 2;  // more would start in waves, and delay the next kernel
  if (results.cutting.most) runs = (results.parts - 1) / results.record_count + 1;
  const LaunchShape shape{.grid = dim3(results.record_count, runs), .threads = kUsualThreads};
#ifndef __HIP__
  if (large && results.has_float16_pieces() && !results.cutting.most) {
    return launch<combine_kernel<Bfloat16, LargeItemPieces, ItemResults>>(shape, results, stream);
  }
#endif
  if (results.q.out_dtype == Dtype::kBfloat16) {
    launch<combine_kernel<Bfloat16, ItemPieces<Bfloat16>, ItemResults>>(shape, results, stream);
  } else {
    launch<combine_kernel<Float16, ItemPieces<Float16>, ItemResults>>(shape, results, stream);
  }
}

}  // namespace fmla
