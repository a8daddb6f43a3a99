// What the warpgroups of a block have in common: the kernel's arguments and its shared memory.
#pragma once

#include "common/loop/ring.cuh"
#include "common/share.cuh"
#include "common/sm90/copy.cuh"

namespace fmla {

// One loader, one scorer and the value warpgroups.
constexpr int kBlockWarps = 2 * kGroupWarps + kValueWarps;
constexpr int kBlockThreads = kBlockWarps * kWarpSize;

// Where a Source found a token.
struct Token {
  static constexpr int kAbsent = -1, kImpossible = -2;  // in place of a page
  int page, offset;

  FMLA_DEVICE bool present() const { return page >= 0; }
  FMLA_DEVICE bool impossible() const { return page == kImpossible; }
};

template <class Source>
struct LoopArguments {
  Source source;
  Results results;
  Sharing sharing;
  int cluster;  // 2: neighbouring blocks read the same tokens, and load half each for both
  int tune;
};

template <class Loop>
struct BlockMemory {
  LowerSlab<kTileTokens> lower[kLowerStages];
  UpperSlab<kTileTokens> upper[Loop::kUpperStages];
  typename Loop::Buffers buffers;
  RingState<Loop::kUpperStages, Loop::kRows> ring;
  ShareFinder<kBlockWarps> finder;
  Share share;
  Place place;
};

}  // namespace fmla
