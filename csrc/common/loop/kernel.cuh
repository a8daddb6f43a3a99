// The attention kernel for a latent cache on Hopper: one block to an SM, for one part of the plan.
//
//     loader -> filled -> scorer -> weighted -> two accumulators -> drained -> loader
//
// A Source says where a request's tokens are, and a Loop (narrow, direct, wide or fp8) how the
// products are laid out and what bounds them.
#pragma once

#include "common/loop/accumulator.cuh"
#include "common/loop/direct.cuh"
#include "common/loop/fp8.cuh"
#include "common/loop/loader.cuh"
#include "common/loop/narrow.cuh"
#include "common/loop/scaler.cuh"
#include "common/loop/scorer.cuh"
#include "common/loop/start.cuh"
#include "common/loop/wide.cuh"
#include "common/record.cuh"

namespace fmla {

template <class Loop, class Source>
__global__ void __launch_bounds__(kBlockThreads, 1)
    attention_kernel(const __grid_constant__ LoopArguments<Source> args) {
  extern __shared__ __align__(kAtomBytes) std::byte shared[];
  auto& memory = *static_cast<BlockMemory<Loop>*>(held_in_register(shared));
  static_assert(sizeof(memory) <= kSharedBytes, "exceeds Hopper's shared memory per block");

  using Filler = std::conditional_t<
      Loop::kDirect, Stager<Loop, Source>,
      std::conditional_t<Loop::Storage::kEncoded, Scaler<Loop, Source>, Loader<Loop, Source>>>;

  const int warp = warp_id(), group = warp / kGroupWarps;
  const uint32_t own_tokens = warp == 0 || group == 3 ? guess_own_tokens(args) : 0;
  if (const int stage = warp - kGroupWarps;
      stage >= 0 && stage < Loop::kUpperStages && elect_lane()) {
    memory.ring.init(stage, Filler::kArrivals);
    fence_for_async_units();
    if constexpr (Source::kMayHaveBoxes) {
      if (args.source.boxes) prefetch_map(args.source.maps[stage % 2]);
    }
  }
  const bool known = is_share_known(args);
  if (threadIdx.x == 0) {
    const Place place = memory.place = args.results.grid.place(blockIdx.x);
    memory.found.init(1);
    if (known) {
      const bool dealt = kMayPrefill<Loop, Source> && args.dealt;
      memory.share = dealt ? dealt_share(args, place.part) : known_share(args, place.part);
      memory.found.arrive_if(true);
    }
  }
  sync_warp();
  warm_arguments(args);
  __syncthreads();

  constexpr int kLaunched = 65536 / kBlockThreads;
  if (group == 0) {
    set_registers<kLaunched, Loop::kLoaderRegisters>();
    Filler(args, memory).run(own_tokens);
    // The fence waits behind the copies in flight, which would hold up any other warp.
    if (threadIdx.x == 0) {
      if (args.results.partials.records) record_split(args, memory.share);
      publish_to_next_kernel();
    }
  } else if (group == 1) {
    set_registers<kLaunched, Loop::kScoreRegisters>();
    Scorer<Loop, Source>(args, memory).run();
  } else {
    set_registers<kLaunched, Loop::kValueRegisters>();
    if (group == 2 && !known && !is_share_guessed(args)) {
      wait_for_previous_kernel();
      const Share share = find_share(args, memory);
      if (threadIdx.x % kGroupThreads == 0) memory.share = share, memory.found.arrive_if(true);
    } else if (group == 3) {
      memory.recorder.when_on(args.timeline, [&] {
        wait_for_previous_kernel();
        memory.recorder.begin(args.timeline);
      });
      if constexpr (Source::kMayGuess && (Loop::kRows < 64 || !Loop::Storage::kEncoded))
        prefetch_first_tokens(args, memory, own_tokens);
    }
    sync_warp();
    Accumulator<Loop, Source>(args, memory, static_cast<Half>(group - 2)).run();
  }
}

template <class Loop, class Source>
void launch_loop(const LoopArguments<Source>& args, Stream stream) {
  launch<attention_kernel<Loop, Source>>({.grid = dim3(args.blocks()),
                                          .threads = kBlockThreads,
                                          .shared_bytes = sizeof(BlockMemory<Loop>)},
                                         args, stream);
  if (args.results.partials.records) launch_combine(args.results, args.sharing, stream);
}

template <class Storage, int kRows>
using LoopFor = std::conditional_t<
    kRows == 64, Wide<Storage>,
    std::conditional_t<Storage::kEncoded, Direct<Storage, kRows>, Narrow<Storage, kRows>>>;

// Picks the loop by the rows of a block.
template <class Storage, template <class, int> class Loop = LoopFor, class Source>
void launch_attention(const LoopArguments<Source>& args, Stream stream) {
  switch (args.results.grid.rows_per_block) {
    case 16:
      return launch_loop<Loop<Storage, 16>>(args, stream);
    case 32:
      return launch_loop<Loop<Storage, 32>>(args, stream);
    case 64:
      return launch_loop<Loop<Storage, 64>>(args, stream);
  }
  throw std::logic_error("no main loop takes this many rows");
}

// Calls `body` with a value of the Storage of a 16-bit cache that suits these queries.
template <class Body>
void with_plain(const Queries& q, Body body) {
  if (q.dtype == Dtype::kBfloat16) {
    return q.rope.data ? body(Plain<Bfloat16, 9>{}) : body(Plain<Bfloat16, 8>{});
  }
  return q.rope.data ? body(Plain<Float16, 9>{}) : body(Plain<Float16, 8>{});
}

template <class Source>
void launch_plain(const LoopArguments<Source>& args, Stream stream) {
  with_plain(args.results.q,
             [&]<class Storage>(Storage) { launch_attention<Storage>(args, stream); });
}

}  // namespace fmla
