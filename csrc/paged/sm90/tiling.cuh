// How the host cuts up a call that follows the line.
#pragma once

#include <cmath>

#include "paged/sm90/prices.cuh"

namespace fmla::paged {

constexpr int kMostPieces = 20;  // of an item with several heads
constexpr int kMostBands = 8, kLeastBandedTokens = 1024;

// Several heads in an item change the order of sums, so a call that may not split has one.
inline bool may_join_heads(const PagedAttentionParams& p, bool split) {
  return split && !p.cutting.most && !p.values.along_tokens;
}

inline bool lie_by_token(const PagedAttentionParams& p) {
  return p.table.page_size == 1 || p.keys.head_stride_bytes < p.keys.token_stride_bytes;
}

// Items with more rows than a warp's have few heads, so they read a narrow stretch of each token.
// Memory is faster if other blocks read the rest at the same time. Short requests gain nothing.
inline bool wants_bands(const PagedAttentionParams& p, bool split) {
  return may_join_heads(p, split) && lie_by_token(p) && most_rows(p) > kWarpRows &&
         mean_room(p) >= kLeastBandedTokens;
}

// Where a token's heads lie side by side, a tile takes several, so that memory is read in longer
// stretches.
inline int head_bits(const PagedAttentionParams& p, bool split, int tile_rows) {
  if (!may_join_heads(p, split) || !lie_by_token(p)) return 0;
  // A few short requests are done sooner if each head has a block, and nothing is merged.
  const bool is_short = mean_room(p) <= most_whole(p) / kReadCost * tile_rows;
  if (is_short && has_few_rows(p) && all_heads(p) <= p.processors) return 0;
  int bits = std::countr_zero(static_cast<uint32_t>(p.q.cache_heads | kGroupWarps));
  // A piece's results grow with its heads, its rows and its width.
  if (wants_bands(p, split) && has_few_rows(p) && p.values.channels > 64) {
    bits = std::min(bits, 1);
  }
  // Fewer items are each in more pieces, which the combine must read. Half a line is slower yet.
  while (bits > (key_bytes(p) < kLineBytes) && most_rows(p) > kWarpRows / 2 &&
         (all_heads(p) >> bits) * kMostPieces < p.processors) {
    --bits;
  }
  return bits;
}

// About how many all the items have, if none joins heads.
inline double tile_count(const PagedAttentionParams& p, int tile_bits) {
  double tiles = 0;
  for (const Crowd& crowd : crowds_of(p, most_room(p))) {
    const int blocks = blocks_for(p, crowd.queries);
    tiles += std::ceil(std::ldexp(crowd.tokens, -tile_bits)) * blocks * crowd.requests;
  }
  return tiles * p.q.cache_heads;
}

// With no more tiles than SMs, twice as many items of half the rows are finished sooner.
inline int row_bits(const PagedAttentionParams& p, bool split, int tile_bits) {
  const bool halves = may_join_heads(p, split) && tile_count(p, tile_bits) <= p.processors;
  return std::countr_zero<uint32_t>(halves ? kGroupRows : kItemRows);
}

// A tile has a step for each warpgroup, so they can take a head each. A block then begins and
// finishes half as many items, which pays if it would have several. So does reading whole lines.
inline int pair_rows(const PagedAttentionParams& p, bool split) {
  const bool fills_lines = key_bytes(p) < kLineBytes && wants_bands(p, split) &&
                           all_heads(p) / 2 * kMostPieces >= p.processors;
  const bool pairs = may_join_heads(p, split) && p.q.cache_heads % 2 == 0 &&
                     (all_heads(p) > p.processors || fills_lines);
  return pairs ? kGroupRows : 0;
}

// Bands have equal numbers of SMs. A few may be left idle, unless a prefill needs their products.
inline int bands(const PagedAttentionParams& p, bool split, const Tiling& tiling) {
  if (!wants_bands(p, split)) return 1;
  const int sets = p.q.cache_heads >> std::max(tiling.head_bits, int{tiling.pair_rows > 0});
  const int most_idle = most_rows(p) > 1 << tiling.row_bits ? 0 : p.processors / 32;
  int count = std::min(sets, kMostBands);
  while (sets % count || p.processors % count > most_idle) --count;
  return count;
}

// The fewest blocks of rows that the call can have for one cache head.
inline int64_t least_blocks(const PagedAttentionParams& p, const Tiling& tiling) {
  const int64_t queries =
      p.ragged.query_starts ? p.ragged.total_queries : int64_t{p.requests} * p.q.queries;
  return std::max<int64_t>(p.requests, queries * p.q.group >> tiling.row_bits);
}

// Among a few long items, only a few blocks pass from one to another. They do it while all the
// others keep memory busy, so it takes them three times as long.
inline bool has_rare_crossings(const PagedAttentionParams& p, const Tiling& tiling) {
  const int64_t tiles = all_heads(p) * mean_room(p) >> tiling.tile_bits;
  return 4 * least_blocks(p, tiling) * p.q.cache_heads <= p.processors &&
         tiles * kReadCost >= int64_t{kRareItemCost} * p.processors;
}

// Whether each item might get blocks of its own. To find that out takes 0.7 microseconds, which
// only items of many rows repay.
inline bool has_few_items(const PagedAttentionParams& p, const Tiling& tiling) {
  const int sets = p.q.cache_heads >> tiling.head_bits_of(most_rows(p));
  return !p.cutting.most && !has_few_rows(p) && least_blocks(p, tiling) * sets <= p.processors;
}

// A last item that one warpgroup could take would run ahead, and its tokens be read twice.
inline int least_last(const PagedAttentionParams& p, bool split, const Tiling& tiling) {
  return split && !p.cutting.most && 1 << tiling.row_bits == kItemRows ? kGroupRows + 1 : 0;
}

inline Tiling tiling_of(const PagedAttentionParams& p, bool split) {
  const int rows = tile_rows(key_bytes(p)), tile_bits = std::countr_zero<uint32_t>(rows);
  Tiling tiling{.tile_bits = tile_bits,
                .row_bits = row_bits(p, split, tile_bits),
                .few_rows = few_rows(p),
                .head_bits = head_bits(p, split, rows),
                .few = price_of_few_rows(p, rows),
                .many = price_of_many_rows(p, rows),
                .pair_rows = pair_rows(p, split)};
  tiling.least_share =
      std::max({least_share(p), tiling.few.tile.value, tiling.price_of(most_rows(p)).tile.value});
  if (has_rare_crossings(p, tiling)) tiling.few.item = tiling.many.item = kRareItemCost;
  price_some_rows(p, tiling);
  tiling.bands = bands(p, split, tiling);
  tiling.least_last = least_last(p, split, tiling);
  return tiling;
}

// Such a call is spared the combine, which takes a microsecond even with nothing to do. A list of
// pages has room for all the requests, so it is likely that none is near so long. If one is half as
// long again as it should be, that costs about as much.
inline bool is_too_short_to_cut(const PagedAttentionParams& p, const Tiling& tiling) {
  const int tiles = most_whole(p) / tiling.price_of(most_rows(p)).tile.value;
  const int tokens = tiles << (tiling.tile_bits - tiling.head_bits_of(most_rows(p)));
  // The others have a page each, unless they are padding.
  const int64_t others = std::min(int64_t{p.requests - 1} * p.table.page_size, most_room(p) / 2);
  const bool likely = 2 * mean_room(p) <= tokens && 2 * (most_room(p) - others) <= 3 * tokens;
  return !p.cutting.most && (most_room(p) <= tokens || likely);
}

}  // namespace fmla::paged
