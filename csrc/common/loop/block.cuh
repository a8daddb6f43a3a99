// What the warpgroups of a block have in common: its shared memory.
#pragma once

#include "common/loop/ring.cuh"
#include "common/loop/storage.cuh"
#include "common/sm90/recorder.cuh"

namespace fmla {

// One loader, one scorer and the value warpgroups.
constexpr int kBlockWarps = 2 * kGroupWarps + kValueWarps;
constexpr int kBlockThreads = kBlockWarps * kWarpSize;

// A prefill reads its tokens many times, so its queries and results should leave L2 before they do.
template <class Loop, class Source>
constexpr bool kMayPrefill = Source::may_prefill(Loop::kRows) && !Loop::Storage::kEncoded;

template <class Loop>
struct BlockMemory : Loop::Stages {
  typename Loop::Buffers buffers;
  RingState<Loop::kUpperStages, Loop::kRows> ring;
  ShareFinder<kGroupWarps> finder;
  typename Loop::Exchange exchange;
  Share share;
  int first_length;  // of its first request, if the share is guessed
  Barrier found;     // the share is in
  Place place;
  Segment segments[kGroupWarps];  // the one that each loader warp is in
  Recorder<kBlockThreads - 1> recorder;

  FMLA_DEVICE void wait_for_share() const { found.wait(0), wait_for_previous_kernel(); }

  FMLA_DEVICE auto& upper_queries(int stage, int buffer) {
    if constexpr (Loop::kQueriesInRing) {
      return this->upper[stage];
    } else {
      return buffers.upper_queries[buffer];
    }
  }
};

}  // namespace fmla
