// The Source of dense decode: a request's tokens are the first `length` of its pages.
#pragma once

#include <algorithm>
#include <climits>

#include "common/source.cuh"

namespace fmla {

struct NoMaps {
  explicit NoMaps(const MlaDecodeParams&) {}
};

// `Maps` is what an architecture's copy engine needs to know of the cache.
template <class Maps = NoMaps>
struct PageSource : Maps {
  static constexpr bool kMayBeEven = false, kMayGuess = true, kFolds = false;
  static constexpr bool may_prefill(int) { return false; }
  PagedCache cache;
  BlockTable table;
  const int32_t* lengths;
  Ragged ragged;
  Divisor page_size;
  uint32_t capacity;  // of a row of the table, in tokens
  int queries;
  bool causal;

  explicit PageSource(const MlaDecodeParams& p)
      : Maps(p),
        cache(p.cache),
        table(p.table),
        lengths(p.lengths),
        ragged(p.ragged),
        page_size(p.cache.page_size),
        capacity(
            std::min<int64_t>(int64_t{table.columns} * cache.page_size, INT_MAX - kTileTokens)),
        queries(p.q.queries),
        causal(p.causal) {}

  // Ragged offsets are clamped, so that rows stay within the tensors.
  FMLA_DEVICE Request request(int index) const {
    if (!ragged.query_starts) return {index, 0, queries};
    const int begin = min(max(ragged.query_starts[index], 0), ragged.total_queries);
    const int end = min(max(ragged.query_starts[index + 1], begin), ragged.total_queries);
    return {0, begin, min(end - begin, queries)};
  }

  // -1 if it is impossible.
  FMLA_DEVICE int length(int index) const {
    const uint32_t tokens = lengths[index];
    if (!ragged.page_starts) return checked(tokens);

    const uint32_t first = ragged.page_starts[index], end = ragged.page_starts[index + 1];
    const uint32_t first_query = ragged.query_starts[index],
                   end_query = ragged.query_starts[index + 1];
    if (first_query > end_query || end_query > ragged.total_queries ||
        end_query - first_query > queries || first > end || end > table.columns) {
      return -1;
    }
    if (first == end || first_query == end_query) return 0;
    const int64_t total = int64_t{end - first - 1} * page_size.value + tokens;
    return tokens <= page_size.value && total <= capacity ? static_cast<int>(total) : -1;
  }

  FMLA_DEVICE int checked(uint32_t tokens) const {
    return tokens <= capacity ? static_cast<int>(tokens) : -1;
  }

  // Whether a request's length is all there is to read about it. Then it can be guessed: read
  // while an earlier kernel may still change it.
  FMLA_DEVICE bool can_guess() const { return !ragged.page_starts && !ragged.query_starts; }
  FMLA_DEVICE uint32_t guess_tokens(int index) const { return load_early(lengths[index]); }

  FMLA_DEVICE Segment segment(int index) const { return segment(index, length(index)); }

  FMLA_DEVICE Segment segment(int index, int tokens) const {
    Segment s{.destination = {request(index)}, .length = tokens};
    s.visible = causal ? s.length - s.destination.request.queries + 1 : s.length;
    s.lists[0] = table.data + (ragged.page_starts ? ragged.page_starts[index] * table.column_stride
                                                  : index * table.row_stride);
    return s;
  }

  FMLA_DEVICE const int32_t* entry(const Segment& s, uint32_t token) const {
    return s.lists[0] + static_cast<uint32_t>(page_size.quotient(token)) * table.column_stride;
  }

  FMLA_DEVICE Token locate(const Segment& s, uint32_t token, int page, uint32_t head) const {
    const uint32_t offset = token - page_size.quotient(token) * page_size.value;
    const bool present = page >= 0 && page < cache.pages;
    const std::byte* const address = cache.data + (present ? page : 0u) * cache.page_stride_bytes +
                                     offset * cache.token_stride_bytes +
                                     head * cache.head_stride_bytes;
    return Token(present, page >= cache.pages || s.length < 0, address, page, offset,
                 page_size.value);
  }
};

}  // namespace fmla
