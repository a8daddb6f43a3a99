// The requests of a paged-attention call: their queries, the keys that each sees, and their pages.
#pragma once

#include <climits>

#include "common/rows.cuh"

namespace fmla {

// Tokens from `begin` to before `end`. It is empty unless end > begin.
struct Span {
  int begin, end;
};

struct Sequence {
  Request request;
  int keys;        // -1 if its length or its offsets are impossible
  int64_t listed;  // where its pages begin in the table

  FMLA_DEVICE int position(int query) const { return keys - request.queries + query; }
};

struct Batch {
  static constexpr int kLongest = 1 << 30;  // positions and distances then fit 32 bits

  PageTable table;
  Ragged ragged;
  Divisor page_size;
  int requests, most_queries;
  int left, right;  // how far a query sees to each side

  explicit Batch(const PagedAttentionParams& p)
      : table(p.table),
        ragged(p.ragged),
        page_size(p.table.page_size),
        requests(p.requests),
        most_queries(p.q.queries),
        left(p.positions.left < 0 ? INT_MAX : p.positions.left),
        right(p.positions.right < 0 ? INT_MAX : p.positions.right) {}

  // Ragged offsets are clamped, so that rows stay within the tensors. A guess is read while an
  // earlier kernel may still change it.
  template <bool kGuess = false>
  FMLA_DEVICE Sequence sequence(int index) const {
    const auto read = [](const int32_t& word) { return kGuess ? load_early(word) : word; };
    const int first_query = ragged.query_starts ? read(ragged.query_starts[index]) : 0;
    const int end_query = ragged.query_starts ? read(ragged.query_starts[index + 1]) : 0;
    const int first = table.starts ? read(table.starts[index]) : 0;
    const int end = table.starts ? read(table.starts[index + 1]) : table.ids.columns;
    const int64_t room = (int64_t{end} - first) * page_size.value;
    const int64_t keys = table.lengths ? read(table.lengths[index]) : room;

    const bool possible = first >= 0 && first <= end && end <= table.ids.columns && keys >= 0 &&
                          keys <= room && keys <= kLongest;
    Sequence s{{index, 0, most_queries}, possible ? static_cast<int>(keys) : -1, first};
    if (table.ids.data) {
      s.listed = table.starts ? first * table.ids.column_stride : index * table.ids.row_stride;
    }
    if (ragged.query_starts) {
      const int begin = min(max(first_query, 0), ragged.total_queries);
      const int queries = min(max(end_query, begin), ragged.total_queries) - begin;
      s.request = {0, begin, min(queries, most_queries)};
    }
    return s;
  }

  // The keys from the first that `first_query` sees to the last that `last_query` sees. With the
  // two swapped, it is the keys that all the queries between them see.
  FMLA_DEVICE Span seen(const Sequence& s, int first_query, int last_query) const {
    const int earliest = max(s.position(first_query), 0);
    const int later = s.request.queries - 1 - last_query;
    return {earliest - min(earliest, left), s.position(last_query) + min(later, right) + 1};
  }

  // Whether a query sees the key that lies so far behind its position.
  FMLA_DEVICE bool sees(int behind) const { return (behind <= left) & (-behind <= right); }

  // The page of a token within the sequence. A negative one is skipped; one past the cache is an
  // error.
  template <bool kGuess = false>
  FMLA_DEVICE int page_of(const Sequence& s, int token) const {
    const uint32_t entry = page_size.quotient(token);
    if (!table.ids.data) return static_cast<int>(s.listed) + entry;
    const int32_t& page = table.ids.data[s.listed + entry * table.ids.column_stride];
    return kGuess ? load_early(page) : page;
  }

  FMLA_DEVICE int place_of(int token) const {
    return token - page_size.quotient(token) * page_size.value;
  }
};

// A token of one head in the cache.
struct Slot {
  int page, place, head;

  // Its first run. Along tokens, `place` must count runs.
  FMLA_DEVICE const std::byte* in(const Pages& p) const {
    return p.data + page * p.page_stride_bytes + place * p.token_stride_bytes +
           head * p.head_stride_bytes;
  }

  FMLA_DEVICE const float* in(const Scales& s) const {
    return s.data + page * s.page_stride + place * s.token_stride + head * s.head_stride;
  }
};

}  // namespace fmla
