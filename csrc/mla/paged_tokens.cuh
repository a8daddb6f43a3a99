// The Source of dense decode on Hopper, whose copy engine can fetch 16-bit tokens in boxes.
#pragma once

#include "common/loop/block.cuh"
#include "mla/page_source.cuh"

namespace fmla {

struct CacheMaps {
  static constexpr bool kMayHaveBoxes = true;
  CUtensorMap maps[2];  // by Half
  bool boxes = false;   // whether they are valid

  explicit CacheMaps(const MlaDecodeParams& p) {
    if (p.format != Format::kPlain) return;
    const int heads = p.q.cache_heads, upper_chunks = kHalfChunks + (p.q.rope.data != nullptr);
    boxes = encode_cache_map(maps[kLower], p.cache, heads, 0, kHalfChunks) &&
            encode_cache_map(maps[kUpper], p.cache, heads, kHalfChunks, upper_chunks);
  }
};

using PagedTokens = PageSource<CacheMaps>;

void launch_encoded_decode(const LoopArguments<PagedTokens>& args, Stream stream);

}  // namespace fmla
