// One warp's way through a piece whose tiles, or shares of them, it has to itself or with its
// warpgroup. Memory is the bound here, so a tile is given up as soon as can be.
#pragma once

#include "paged/sm90/weigher.cuh"

namespace fmla::paged {

template <class Shape, class Products>
FMLA_DEVICE void attend_apart(const Arguments& args, Memory<Shape>& memory, const Piece& piece,
                              int warp, const QueryRows<Shape>& queries, Sums<Shape>& sums,
                              Products products, typename Memory<Shape>::Stage& stage) {
  using Softmax = Weigher<Shape, Products>;
  constexpr int kTokens = Products::kTokens;
  Softmax weigher(args, memory, piece, warp, queries, sums);
  const Seat seat(args.work, piece.item, warp);
  const bool few = !Products::kByGroup && (Shape::kGroupProducts || !Shape::kManyRows || seat.few);
  const bool idle = !Products::kByGroup && seat.first_row >= piece.item.rows;
  const bool halves = kTokens < Shape::kRows && !few &&
                      (Products::kByGroup || piece.item.rows <= seat.group_rows());
  const int rows = few ? kTokens : halves ? Shape::kRows / 2 : Shape::kRows;
  const int first_row = uniform(few ? (seat.head << piece.token_bits) +
                                          (warp % kGroupWarps >> piece.item.head_bits) * kTokens
                                : halves ? warp / kGroupWarps * rows
                                         : 0);
  const int end_row = few || halves ? first_row + rows : Shape::kRows;
  // Bit 0 for the even tiles, and bit 1 for the odd.
  const int turns = uniform(idle ? 0 : few && seat.alternates ? 1 << warp / kGroupWarps : 3);
  const int end = uniform(piece.end_tile);
  for (int tile = uniform(piece.begin_tile); tile < end; ++tile) {
    memory.stages.wait_for_contents(stage);
    if (turns >> (tile & 1) & 1) {
#pragma unroll 1
      for (int row = first_row; row < end_row; row += kTokens) {
        const bool plain = weigher.is_plain(stage.entry());
        typename Softmax::Scores s;
        typename Softmax::Weights weights;
        products.score(s, memory.keys(stage), row);
        float added[2];
        weigher.run(s, plain, stage.entry(), tile, row, weights, added);
        weigher.count(added);
        products.add(sums, weights, args.values, memory.values(stage), row);
        if (Products::kByGroup) break;
      }
    }
    memory.stages.release(stage);
  }
}

}  // namespace fmla::paged
