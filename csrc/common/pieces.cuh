// Batch-invariant calls: where a request is cut, and the list of pieces that blocks then follow.
#pragma once

#include "common/rows.cuh"

namespace fmla {

FMLA_DEVICE int pieces_of(const Cutting& cutting, uint32_t tiles) {
  const int finest = (tiles - 1) / cutting.shortest + 1;
  const int coarsest = (tiles - 1) / cutting.longest + 1;
  return min(max(coarsest, min(finest, cutting.wanted)), cutting.most);
}

// piece * tiles / pieces, without overflow.
FMLA_DEVICE int first_tile_of(uint32_t piece, uint32_t pieces, uint32_t tiles) {
  return tiles / pieces * piece + tiles % pieces * piece / pieces;
}

struct CutRequest {
  int tiles, pieces;
};

// The number of a request's first piece, and how many the launch has.
struct Ranking {
  int first, count;
};

// A whole warp calls it. `cut(request)` gives a CutRequest.
template <class Measure>
FMLA_DEVICE Ranking rank_pieces(int request, CutRequest own, int requests, Measure cut) {
  int64_t sums = 0;  // all pieces in the upper half, and those ahead of this request's in the lower
#pragma unroll 4
  for (int index = lane_id(); index < requests; index += kWarpSize) {
    const CutRequest other = cut(index);
    const int64_t pieces = other.pieces;
    const int64_t longer = int64_t{other.tiles} * own.pieces - own.tiles * pieces;
    sums += (pieces << 32) + (longer + (index < request) > 0 ? pieces : 0);
  }
  sums = sum_over_warp(sums);
  return {static_cast<int>(sums), static_cast<int>(sums >> 32)};
}

// A listing kernel has a warp for each request, so that no two need to meet.
constexpr int kListingWarps = 4;

FMLA_DEVICE int request_to_list() { return blockIdx.x * kListingWarps + warp_id(); }

inline LaunchShape listing_shape(int requests) {
  return {.grid = dim3((requests - 1) / kListingWarps + 1), .threads = kListingWarps * kWarpSize};
}

struct alignas(16) ListedPiece {
  int request, first_tile, end_tile;
  int slot;  // of its part's first block, or Partials::kWhole
};

// The pieces of a launch are numbered from the longest to the shortest, and dealt to the parts to
// and fro, which evens out their loads. A piece's number is its slot.
struct Listing {
  ListedPiece* pieces = nullptr;  // [part, turn]; null if the call follows a plan
  SplitRecord* records;           // by number; `first_part` is that of the request's first piece
  int* count;
  int turns;

  struct Sizes {
    size_t numbers, turns, blocks;  // that would have as many slots as all the pieces need

    Sizes(const Sharing& sharing, const RowGrid& grid)
        : numbers(size_t{1} * sharing.requests * sharing.cutting.most),
          turns((numbers - 1) / sharing.parts + 1),
          blocks((numbers * grid.blocks_per_part.value + 3) / 4 * 2) {}
  };

  static size_t bytes(const Sharing& sharing, const RowGrid& grid) {
    const Sizes sizes(sharing, grid);
    return list_bytes(sharing, sizes) + Partials::bytes(sizes.blocks, grid.rows_per_block);
  }

  // Shares the scratch out between the list and the slots.
  static Listing within(std::byte* scratch, const Sharing& sharing, Results& results) {
    const Sizes sizes(sharing, results.grid);
    results.partials = Partials::within(scratch + list_bytes(sharing, sizes), sizes.blocks,
                                        results.grid.rows_per_block);
    results.partials.records = nullptr;
    auto* const pieces = reinterpret_cast<ListedPiece*>(scratch);
    auto* const records = reinterpret_cast<SplitRecord*>(pieces + sharing.parts * sizes.turns);
    return {pieces, records, reinterpret_cast<int*>(records + sizes.numbers),
            static_cast<int>(sizes.turns)};
  }

  // The part that is `place`th in a round of the deal, and the other way round.
  static FMLA_DEVICE int dealt(int place, int turn, int parts) {
    return turn % 2 ? parts - 1 - place : place;
  }

  // What a part is dealt in a turn.
  static FMLA_DEVICE int number_of(int part, int turn, int parts) {
    return turn * parts + dealt(part, turn, parts);
  }

  FMLA_DEVICE int pieces_in(int part, const Divisor& parts) const {
    const int total = *count, rounds = parts.quotient(total);
    return rounds + (dealt(part, rounds, parts.value) < total - rounds * parts.value);
  }

 private:
  static size_t list_bytes(const Sharing& sharing, const Sizes& sizes) {
    const size_t bytes = sharing.parts * sizes.turns * sizeof(ListedPiece) +
                         sizes.numbers * sizeof(SplitRecord) + sizeof(int);
    return (bytes + 255) / 256 * 256;
  }
};

void launch_combine(const Results& results, const Listing& listing, int blocks, Stream stream);

}  // namespace fmla
