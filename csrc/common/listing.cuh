// The kernel that lists the pieces of a batch-invariant call. A warp takes one request, and ranks
// it against all the others, so no two warps need to meet.
#pragma once

#include "common/source.cuh"

namespace fmla {

constexpr int kListingWarps = 4;

template <class Source>
__global__ void __launch_bounds__(kListingWarps* kWarpSize)
    listing_kernel(const LoopArguments<Source> args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const DividedSharing& sharing = args.sharing;
  const int request = blockIdx.x * kListingWarps + warp_id();
  if (request >= sharing.requests) return;

  const int tiles = tiles_of(args.source.length(request));
  const int pieces = pieces_of(sharing.cutting, tiles);
  int64_t sums = 0;  // all pieces in the upper half, and those ahead of this request's in the lower
#pragma unroll 4
  for (int other = lane_id(); other < sharing.requests; other += kWarpSize) {
    const int other_tiles = tiles_of(args.source.length(other));
    const int64_t other_pieces = pieces_of(sharing.cutting, other_tiles);
    const int64_t longer = int64_t{other_tiles} * pieces - tiles * other_pieces;
    sums += (other_pieces << 32) + (longer + (other < request) > 0 ? other_pieces : 0);
  }
  sums = sum_over_warp(sums);
  const int first = static_cast<uint32_t>(sums);

  const Listing& listing = args.listing;
  if (request == 0 && lane_id() == 0) *listing.count = sums >> 32;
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
  const LaunchShape shape{.grid = dim3((args.sharing.requests - 1) / kListingWarps + 1),
                          .threads = kListingWarps * kWarpSize};
  launch<listing_kernel<Source>>(shape, args, stream);
  attend();
  launch_combine(args.results, args.listing, args.blocks(), stream);
}

}  // namespace fmla
