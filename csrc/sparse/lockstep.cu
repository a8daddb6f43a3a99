// Sparse decode of up to 16 heads a block over packed caches, for shares that the arguments settle.
//
// Such calls have a few tiles for each SM, so what counts is the time from the launch to the first
// copy, and from the last one to the result. In the main loop's pipeline, each role runs hundreds
// of instructions for the first time on that path, alone. Here a team of eight warps shares both
// products, and scores the next tile while the weigher takes the softmax of this one:
//
//     feeder -> team: Q K^T -> weigher -> team: P V -> feeder
#include "common/record.cuh"
#include "sparse/lockstep/feeder.cuh"
#include "sparse/lockstep/team.cuh"
#include "sparse/lockstep/weigher.cuh"

namespace fmla {
namespace lockstep {

template <class Shape>
__global__ void __launch_bounds__(kThreads, 1)
    lockstep_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(kAtomBytes) std::byte shared[];
  auto& memory = *static_cast<Memory<Shape>*>(held_in_register(shared));
  static_assert(sizeof(memory) <= kSharedBytes, "exceeds Hopper's shared memory per block");

  const Place place = args.results.grid.place(blockIdx.x);
  const Share share = known_share(args, place.part);
  constexpr int kLaunched = 65536 / kThreads;
  if (warp_id() < kTeamWarps) {
    set_registers<kLaunched, 184>();
    return Team<Shape>(args, memory).run(place, share);
  }
  set_registers<kLaunched, 72>();
  Feeder<Shape> feeder(args, memory, share);
  if (warp_id() >= kTeamWarps + kGroupWarps) {
    feeder.prefetch();
    return Weigher<Shape>(args, memory).run(place, share);
  }
  feeder.run();
  if (threadIdx.x == kTeamThreads) {
    if (args.results.partials.records)
      record_split(args, share, [&](int) { return query_tiles(args); });
    publish_to_next_kernel();
  }
}

template <class Shape>
void launch_shape(const Arguments& args, Stream stream) {
  launch<lockstep_kernel<Shape>>(
      {.grid = dim3(args.blocks()), .threads = kThreads, .shared_bytes = sizeof(Memory<Shape>)},
      args, stream);
  if (args.results.partials.records) launch_combine(args.results, args.sharing, stream);
}

template <class Storage, int kRows>
void launch_rows(const Arguments& args, Stream stream) {
  if (args.results.q.dtype == Dtype::kBfloat16)
    return launch_shape<Shape<Storage, Bfloat16, kRows>>(args, stream);
  launch_shape<Shape<Storage, Float16, kRows>>(args, stream);
}

template <class Storage>
void launch_storage(const Arguments& args, Stream stream) {
  if (args.results.grid.rows_per_block == 8) return launch_rows<Storage, 8>(args, stream);
  launch_rows<Storage, 16>(args, stream);
}

}  // namespace lockstep

void launch_lockstep(LoopArguments<SelectedTokens> args, Stream stream) {
  const int listed = args.source.lists[0].selection.topk + args.source.lists[1].selection.topk;
  args.common_cost = Divisor(args.sharing.request_cost + tiles_of(listed));
  args.results.partials.units_by_chunk = true;
  if (args.format == Format::kV32) return lockstep::launch_storage<V32>(args, stream);
  lockstep::launch_storage<V4>(args, stream);
}

}  // namespace fmla
