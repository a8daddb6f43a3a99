// What the host can tell of a call's requests, without reading their lengths.
#pragma once

#include <array>

#include "paged/sm90/block.cuh"

namespace fmla::paged {

constexpr int kItemRows = kAttenders * kWarpRows;

inline int key_bytes(const PagedAttentionParams& p) {
  return p.keys.channels * (p.format == Format::kPlain ? 2 : 1);
}
inline int most_rows(const PagedAttentionParams& p) { return p.q.queries * p.q.group; }

// With two warps' rows, wide 16-bit tokens are done sooner by a warpgroup, which has less to merge.
inline int few_rows(const PagedAttentionParams& p) {
  const bool suits_groups =
      p.format == Format::kPlain && p.values.channels > 64 && !p.values.along_tokens;
  return suits_groups ? kWarpRows : kFewRows;
}

inline bool has_few_rows(const PagedAttentionParams& p) { return most_rows(p) <= few_rows(p); }
inline int64_t all_heads(const PagedAttentionParams& p) {
  return int64_t{p.requests} * p.q.cache_heads;
}

// The tokens that the table has room for in a request, at most and on average. Lengths are not
// known here.
inline int64_t most_room(const PagedAttentionParams& p) {
  return int64_t{p.table.ids.columns} * p.table.page_size;
}

inline int64_t mean_room(const PagedAttentionParams& p) {
  return most_room(p) / (p.table.starts ? std::max(p.requests, 1) : 1);
}

// Of a request, for one cache head, if items have all their rows.
inline int blocks_for(const PagedAttentionParams& p, int queries) {
  return (queries * p.q.group - 1) / kItemRows + 1;
}

// So many requests that are much alike.
struct Crowd {
  int requests, queries;
  int64_t tokens;  // on average
};

// A request with the most queries, and all the others. None is expected to be over `longest`.
inline std::array<Crowd, 2> crowds_of(const PagedAttentionParams& p, int64_t longest) {
  const int others = p.requests - 1;
  const int64_t own = std::min(std::max<int64_t>(p.q.queries, mean_room(p)), longest);
  if (others < 1) return {{{1, p.q.queries, own}, {0, p.q.queries, own}}};
  const int queries = p.ragged.query_starts
                          ? (std::max(p.ragged.total_queries - p.q.queries, 1) - 1) / others + 1
                          : p.q.queries;
  const int64_t tokens = p.table.starts ? (most_room(p) - own) / others : most_room(p);
  return {
      {{1, p.q.queries, own}, {others, std::min(queries, p.q.queries), std::min(tokens, longest)}}};
}

// Whether the longest prefill, even with no context, has more tiles than all the decodes.
inline bool is_mostly_prefill(const PagedAttentionParams& p) {
  const int64_t blocks = most_rows(p) / kItemRows;
  return blocks * p.q.queries / 2 >= p.requests * mean_room(p);
}

// The decodes' share of the tiles, if the prefill has the longest context.
inline double decode_share(const PagedAttentionParams& p) {
  const auto [prefill, others] = crowds_of(p, most_room(p));
  const double longest = std::max<int64_t>(p.longest, prefill.tokens);
  const double rest =
      std::max(prefill.tokens + 1.0 * others.requests * others.tokens - longest, 0.0);
  return rest / (rest + std::max(blocks_for(p, prefill.queries) * longest, 1.0));
}

}  // namespace fmla::paged
