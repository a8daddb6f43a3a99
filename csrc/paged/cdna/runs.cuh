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

// 64 channels of 8 bits make half a run for each thread. Two lanes then load the same one.
constexpr int lanes_to_a_run(int channels, int number_bytes) {
  return channels * number_bytes < kLineBytes ? 2 : 1;
}

// Writes a run from `pieces` on, as 16-bit numbers.
template <class Code, int kSharers>
FMLA_DEVICE void store_run(uint4* pieces, uint4 run) {
  if constexpr (std::is_void_v<Code>) {
    store_shared(*pieces, run);
  } else if constexpr (kSharers == 2) {
    store_shared(pieces[threadIdx.x % 2], widen_8<Code>(half_of(run, threadIdx.x % 2)));
  } else {
    store_codes(pieces, run, widen_8<Code>);
  }
}

// Runs of a token's channels.
template <int kChannels, int kNumberBytes>
class ChannelRuns {
 public:
  static constexpr bool kAlongTokens = false;
  using Target = Tile<kChannels>;

  FMLA_DEVICE void request(const RunsAt& at) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) runs_[i] = at.load(index(i));
  }

  template <class Code>
  FMLA_DEVICE void land(Target& tile, bool present) const {
    uint4* const row = tile.token(token_id());
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      store_run<Code, kSharers>(row + index(i) * 2 / kNumberBytes, kept_if(present, runs_[i]));
    }
  }

 private:
  static constexpr int kSharers = lanes_to_a_run(kChannels, kNumberBytes);
  static_assert(kChannels * kNumberBytes * kSharers % kLineBytes == 0);
  static constexpr int kRuns = kChannels * kNumberBytes * kSharers / kLineBytes;

  static FMLA_DEVICE uint32_t index(int run) { return run * kTokenLanes + piece_id() / kSharers; }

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

  FMLA_DEVICE void values(int first_channel, uint4* operands) const {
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

  static FMLA_DEVICE int first_token() { return threadIdx.x % kLanes / kSharers * kTokens; }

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
      store_run<Code, kSharers>(tile.channel(channel(i)) + first_token() / kLaneTokens, run);
    }
  }

 private:
  static constexpr int kSharers = lanes_to_a_run(kChannels, kNumberBytes);
  static constexpr int kLanes = kStepTokens / kTokens * kSharers, kAtOnce = kBlockThreads / kLanes;
  static_assert(kChannels % kAtOnce == 0);
  static constexpr int kRuns = kChannels / kAtOnce;

  static FMLA_DEVICE int channel(int run) { return run * kAtOnce + threadIdx.x / kLanes; }

  uint4 runs_[kRuns];
};

}  // namespace fmla
