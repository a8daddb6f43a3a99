// The Source of dense decode on Hopper, whose copy engine can fetch tokens in boxes.
#pragma once

#include "common/loop/block.cuh"
#include "mla/page_source.cuh"

namespace fmla {

inline bool has_fp8_scores(const Queries& q) { return q.dtype == Dtype::kE4m3; }

struct CacheMaps {
  static constexpr bool kMayHaveBoxes = true;
  // By Half. For FP8 scores they take the value and RoPE; otherwise both take encoded tokens whole.
  CUtensorMap maps[2];
  bool boxes = false;  // whether they are valid

  explicit CacheMaps(const MlaDecodeParams& p) {
    const int heads = p.q.cache_heads, chunks = kValueChunks + (p.q.rope.data != nullptr);
    if (p.format == Format::kPlain) {
      boxes = encode_cache_map(maps[kLower], p.cache, heads, {0, kHalfChunks}) &&
              encode_cache_map(maps[kUpper], p.cache, heads,
                               {kHalfChunks * kChunkBytes, chunks - kHalfChunks});
    } else if (has_fp8_scores(p.q)) {
      boxes = encode_cache_map(maps[kLower], p.cache, heads, {0, kHalfChunks}) &&
              encode_cache_map(maps[kUpper], p.cache, heads,
                               {chunks > kValueChunks ? kValueWidth : 0, 1, 64});
    } else {
      const int bytes = p.format == Format::kV32 ? V32::kBytes : 64 * chunks;
      boxes = encode_cache_map(maps[kUpper], p.cache, heads, {0, 1, bytes, kStagedTokenBytes});
      maps[kLower] = maps[kUpper];
    }
  }
};

using PagedTokens = PageSource<CacheMaps>;

void launch_encoded_decode(const LoopArguments<PagedTokens>& args, Stream stream);

}  // namespace fmla
