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
