// The Source of dense decode: a request's tokens are the first `length` of its pages.
#pragma once

#include <algorithm>
#include <climits>

#include "common/loop/block.cuh"

namespace fmla {

struct PagedTokens {
  CUtensorMap maps[2];  // by Half
  bool boxes;  // whether they are valid
  L2Policy policy = L2Policy::kNormal;
  PagedCache cache;
  BlockTable table;
  const int32_t* lengths;
  Divisor page_size;
  uint32_t capacity;  // of a row of the table, in tokens
  int queries;
  bool causal;

  PagedTokens(const MlaDecodeParams& p, int chunks)
      : cache(p.cache),
        table(p.table),
        lengths(p.lengths),
        page_size(p.cache.page_size),
        capacity(std::min<int64_t>(int64_t{table.columns} * cache.page_size, INT_MAX - 1)),
        queries(p.q.queries),
        causal(p.causal) {
    boxes = encode_cache_map(maps[kLower], cache, p.q.cache_heads, 0, kHalfChunks) &&
 encode_cache_map(maps[kUpper], cache, p.q.cache_heads, kHalfChunks, chunks - kHalfChunks) && !(g_tune & 1);
  }

  FMLA_DEVICE Request request(int index) const { return {index, 0, queries}; }

  // -1 if the table cannot hold it.
  FMLA_DEVICE int length(int request) const {
    const uint32_t tokens = lengths[request];
    return tokens <= capacity ? static_cast<int>(tokens) : -1;
  }

  // How many tokens the request's first query sees; each later query sees one more.
  FMLA_DEVICE int visible(const Request& request, int length) const {
    return causal ? length - request.queries + 1 : length;
  }

  FMLA_DEVICE Token find(int request, int token, int length) const {
    if (token >= length) return {length < 0 ? Token::kImpossible : Token::kAbsent, 0};
    const int column = page_size.quotient(token), page = *entry(request, column);
    return {page >= cache.pages ? Token::kImpossible : max(page, Token::kAbsent),
            token - column * page_size.value};
  }

  FMLA_DEVICE const std::byte* address(Token token, int head) const {
    return cache.data + max(token.page, 0) * cache.page_stride_bytes +
           token.offset * cache.token_stride_bytes + head * cache.head_stride_bytes;
  }

  FMLA_DEVICE void expect(Cut cut) const {
    const uint32_t token = static_cast<uint32_t>(cut.tile) * kTileTokens;
    if (token < capacity) prefetch_line(entry(cut.request, page_size.quotient(token)));
  }

 private:
  FMLA_DEVICE const int32_t* entry(int request, int column) const {
    return table.data + request * table.row_stride + column * table.column_stride;
  }
};

}  // namespace fmla
