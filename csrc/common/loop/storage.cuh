// Plain tokens go straight into the ring. Encoded ones are first staged as they are stored.
#pragma once

#include "common/formats.cuh"
#include "common/loop/ring.cuh"

namespace fmla {

// The longest format. It is also 16 mod 128, so eight tokens' pieces fall in different banks.
constexpr int kStagedTokenBytes = 656;

struct alignas(128) StagedTile {
  std::byte rows[kTileTokens][kStagedTokenBytes];
  FMLA_DEVICE uint32_t address(int token) const { return shared_address(rows[token]); }
};

// Calls `body` with a value of the type that widens this cache's codes.
template <class Storage, class Body>
FMLA_DEVICE void with_code(Format format, Body body) {
  if (Storage::kBlockScaled || format == Format::kE4m3) {
    body(E4m3{});
  } else if (format == Format::kE5m2) {
    body(E5m2{});
  } else {
    body(Int8{});
  }
}

template <class Code>
FMLA_DEVICE uint4 widen_8(uint32_t first, uint32_t second) {
  const uint2 a = Code::widen(first), b = Code::widen(second);
  return {a.x, a.y, b.x, b.y};
}

}  // namespace fmla
