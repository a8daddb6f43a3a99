// How tokens reach LDS on CDNA, 32 at a time. While one step is multiplied, the next two are on
// their way into registers. Eight lanes take 128 bytes of a token at a time.
//
// No load of a token is conditional, so the compiler can wait for one step's while the next step's
// are still in flight. In place of what is absent, a thread reads the queries and drops them.
#pragma once

#include "common/cdna/codes.cuh"
#include "common/cdna_loop/tile.cuh"

namespace fmla {

constexpr int kBlockWaves = 4, kBlockThreads = kBlockWaves * kWarpSize;
constexpr int kTokenLanes = kBlockThreads / kStepTokens, kLineBytes = kTokenLanes * sizeof(uint4);

FMLA_DEVICE int token_id() { return threadIdx.x / kTokenLanes; }
FMLA_DEVICE int piece_id() { return threadIdx.x % kTokenLanes; }

// What the scores need to know of a token. Absent ones are zeros in the tile.
enum Mark : uint8_t { kPresent = 0, kAbsent = 1, kImpossible = 2 };

FMLA_DEVICE Mark mark_of(bool present, bool impossible) {
  return impossible ? kImpossible : present ? kPresent : kAbsent;
}

struct alignas(uint2) Marks {
  Mark of_token[kStepTokens];

  // Those of this lane's scores, a byte each.
  FMLA_DEVICE uint2 own() const {
    return load_shared(reinterpret_cast<const uint2*>(this)[quarter_id()]);
  }
};

FMLA_DEVICE uint4 kept_if(bool keep, uint4 v) {
  return {keep ? v.x : 0, keep ? v.y : 0, keep ? v.z : 0, keep ? v.w : 0};
}

// Sixteen codes become two pieces. Four of eight lanes write the second first, to meet other banks.
template <class Expand>
FMLA_DEVICE void store_codes(uint4* pieces, uint4 codes, Expand expand) {
#pragma unroll
  for (int turn = 0; turn < 2; ++turn) {
    const int half = turn ^ piece_id() / 4;
    store_shared(pieces[half], expand(half_of(codes, half)));
  }
}

constexpr int kFlights = 2;

// Calls request(flight, token) two steps ahead of step(flight, token), which renews its flight once
// that has landed. Loads return in order, so whatever else the steps need from global memory must
// come before. The last step may begin past `end`: with a second way out of the loop, the compiler
// loses count of the loads, and waits for them all.
template <class Flight, class Request, class Step>
FMLA_DEVICE void take_steps(uint32_t first, uint32_t end, Request request, Step step) {
  Flight flights[kFlights];
#pragma unroll
  for (int i = 0; i < kFlights; ++i) request(flights[i], first + i * kStepTokens);
  for (; first < end; first += kFlights * kStepTokens) {
#pragma unroll
    for (int i = 0; i < kFlights; ++i) step(flights[i], first + i * kStepTokens);
  }
}

}  // namespace fmla
