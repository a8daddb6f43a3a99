// The kernel that lists the pieces of a batch-invariant call.
#pragma once

#include "common/source.cuh"

namespace fmla {

template <class Source>
__global__ void __launch_bounds__(kListingWarps* kWarpSize)
    listing_kernel(const LoopArguments<Source> args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const DividedSharing& sharing = args.sharing;
  const int request = request_to_list();
  if (request >= sharing.requests) return;

  const auto cut = [&](int index) {
    const int tiles = tiles_of(args.source.length(index));
    return CutRequest{tiles, pieces_of(sharing.cutting, tiles)};
  };
  const auto [tiles, pieces] = cut(request);
  const auto [first, count] = rank_pieces(request, {tiles, pieces}, sharing.requests, cut);

  const Listing& listing = args.listing;
  if (request == 0 && lane_id() == 0) *listing.count = count;
  for (int piece = lane_id(); piece < pieces; piece += kWarpSize) {
    const int number = first + piece, turn = sharing.by_parts.quotient(number);
    const int part = Listing::dealt(number - turn * sharing.parts, turn, sharing.parts);
    const int slot = number * args.results.grid.blocks_per_part.value;
    listing.pieces[part * listing.turns + turn] = {request, first_tile_of(piece, pieces, tiles),
                                                   first_tile_of(piece + 1, pieces, tiles),
                                                   pieces > 1 ? slot : Partials::kWhole};
    listing.records[number] = {args.source.request(request), first, pieces};
  }
}

// Runs `attend`, which launches a main loop, between the listing and its combine if there is one.
template <class Source, class Attend>
void launch_listed(const LoopArguments<Source>& args, Stream stream, Attend attend) {
  if (!args.listing.pieces) return attend();
  launch<listing_kernel<Source>>(listing_shape(args.sharing.requests), args, stream);
  attend();
  launch_combine(args.results, args.listing, args.blocks(), stream);
}

}  // namespace fmla
