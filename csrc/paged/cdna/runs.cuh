// A thread's share of a step's keys or values on their way to LDS, in runs of 16 bytes.
#pragma once

#include "common/cdna_loop/steps.cuh"
#include "paged/batch.cuh"

namespace fmla {

// The runs of one token, or of one run of tokens, `stride` bytes apart. Absent ones are `spare`.
struct RunsAt {
  const std::byte* first;
  int64_t stride;

  FMLA_DEVICE RunsAt(const Pages& pages, const Slot& slot, bool present, const void* spare)
      : first(present ? slot.in(pages) : static_cast<const std::byte*>(spare)),
        stride(present ? pages.channel_stride_bytes : 0) {}

  FMLA_DEVICE uint4 load(int index) const { return load_global<uint4>(first + index * stride); }
};

// Runs of a token's channels.
template <int kChannels, int kNumberBytes>
class ChannelRuns {
 public:
  static constexpr bool kAlongTokens = false;
  using Target = Tile<kChannels>;

  FMLA_DEVICE void request(const RunsAt& at) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) runs_[i] = at.load(i * kTokenLanes + piece_id());
  }

  template <class Code>
  FMLA_DEVICE void land(Target& tile, bool present) const {
    uint4* const row = tile.token(token_id());
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int run = i * kTokenLanes + piece_id();
      if constexpr (kNumberBytes == 2) {
        store_shared(row[run], kept_if(present, runs_[i]));
      } else {
        store_codes(row + 2 * run, kept_if(present, runs_[i]), widen_8<Code>);
      }
    }
  }

 private:
  static_assert(kChannels * kNumberBytes % kLineBytes == 0);
  static constexpr int kRuns = kChannels * kNumberBytes / kLineBytes;
  uint4 runs_[kRuns];
};

// Values by channel, which is how the products want them. As in Tile, two pieces of padding keep
// reads in different banks. Four more between products do so for the writes.
template <int kChannels>
class TransposedTile {
 public:
  FMLA_DEVICE uint4* channel(int index) {
    return products_[index % kLineChannels] + index / kLineChannels * kLinePieces;
  }

  FMLA_DEVICE void values(int first_channel, uint4 (&operands)[kPieceChannels]) const {
    const int line = first_channel / kLineChannels + line_id();
#pragma unroll
    for (int c = 0; c < kLineChannels; ++c) {
      operands[c] = load_shared(products_[c][line * kLinePieces + quarter_id()]);
    }
  }

 private:
  static constexpr int kLineChannels = line_channels(kChannels);
  static constexpr int kLinePieces = kStepTokens / kLaneTokens + 2;
  uint4 products_[kLineChannels][kChannels / kLineChannels * kLinePieces + 4];
};

// Runs of a channel's tokens. Neighbouring lanes take the runs that a channel has in a step.
template <int kChannels, int kNumberBytes>
class TokenRuns {
 public:
  static constexpr bool kAlongTokens = true;
  static constexpr int kTokens = sizeof(uint4) / kNumberBytes;  // of a run
  using Target = TransposedTile<kChannels>;

  static FMLA_DEVICE int first_token() { return threadIdx.x % kLanes * kTokens; }

  FMLA_DEVICE void request(const RunsAt& at) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) runs_[i] = at.load(channel(i));
  }

  // Only the tokens of `kept`, which counts from the run's first, are not zeroed.
  template <class Code>
  FMLA_DEVICE void land(Target& tile, Span kept) const {
    Packed<uint32_t, 4> mask = ~0u;
    if (any_lane(kept.begin > 0 || kept.end < kTokens)) {
      constexpr uint32_t kBits = 8 * kNumberBytes, kNumber = (1u << kBits) - 1;
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t < kept.begin || t >= kept.end) mask[t * kBits / 32] &= ~(kNumber << t * kBits % 32);
      }
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const uint4 run = bits_as<uint4>(bits_as<Packed<uint32_t, 4>>(runs_[i]) & mask);
      uint4* const pieces = tile.channel(channel(i)) + first_token() / kLaneTokens;
      if constexpr (kNumberBytes == 2) {
        store_shared(*pieces, run);
      } else {
        store_codes(pieces, run, widen_8<Code>);
      }
    }
  }

 private:
  static constexpr int kLanes = kStepTokens / kTokens, kAtOnce = kBlockThreads / kLanes;
  static_assert(kChannels % kAtOnce == 0);
  static constexpr int kRuns = kChannels / kAtOnce;

  static FMLA_DEVICE int channel(int run) { return run * kAtOnce + threadIdx.x / kLanes; }

  uint4 runs_[kRuns];
};

}  // namespace fmla
