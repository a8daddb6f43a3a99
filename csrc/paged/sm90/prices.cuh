// What the host takes each tile and item on the line to cost.
#pragma once

#include "paged/sm90/crowds.cuh"
#include "paged/sm90/gather.cuh"

namespace fmla::paged {

// Costs count quarters of the time in which an SM gets a tile while all are reading.
constexpr int kReadCost = 4, kItemCost = 20, kRareItemCost = 64;
constexpr int kMostWhole = 6 * kReadCost;

// The cost of the longest item that is not worth a combine. Few rows take their time by the byte,
// and the widest tiles have twice as many.
inline int most_whole(const PagedAttentionParams& p) {
  return has_few_rows(p) && key_bytes(p) > 3 * kLineBytes ? kMostWhole / 2 : kMostWhole;
}

// The widest tiles take a lone SM longer than others, and so do those that it must gather.
inline int least_share(const PagedAttentionParams& p) {
  return (p.keys.channels > 192 || (may_gather(p) && !is_unpaged(p)) ? 2 : 3) * kReadCost;
}

// The softmax takes its time by the token, and narrow tokens have tiles of twice as many.
inline int many_tile_cost(const PagedAttentionParams& p, int tile_rows) {
  const bool encoded = p.format != Format::kPlain;
  if (p.values.along_tokens) return encoded ? 24 : 12;
  if (encoded && p.keys.channels == 128) return 13;
  return tile_rows > 64 ? 9 : encoded ? 10 : 6;
}

// To begin and finish an item takes as long as so many tokens. The wider they are, the fewer.
inline int many_item_tokens(const PagedAttentionParams& p) {
  if (p.values.channels == 64) return 432;
  return p.format == Format::kPlain && p.values.channels > 128 ? 208 : 352;
}

inline Price price_of_many_rows(const PagedAttentionParams& p, int tile_rows) {
  const int tile = many_tile_cost(p, tile_rows);
  const int item = p.values.along_tokens ? kItemCost : tile * many_item_tokens(p) / tile_rows;
  return {item, Divisor(tile), item};
}

// Three of the largest tiles on their way to each SM are far more than memory needs. Every load
// then queues behind them, and a prefill, which holds two of its three stages, waits for each tile.
// Paced decodes leave the queues short, and get a tile about as often as a prefill does.
inline bool wants_pacing(const PagedAttentionParams& p) {
  const bool boxed = is_unpaged(p) || p.table.page_size % (kStepTokens / 2) == 0;
  if (key_bytes(p) <= 3 * kLineBytes || !boxed || has_few_rows(p) || p.cutting.most) return false;
  return most_rows(p) <= kGroupRows || (!is_mostly_prefill(p) && decode_share(p) >= 0.4);
}

// Beside many rows, few are not bound by memory alone. Narrow tokens have more of a softmax, and
// with two warps' rows each warpgroup weighs and widens every tile.
inline int mixed_tile_cost(const PagedAttentionParams& p, int tile_rows) {
  const bool two = crowds_of(p, most_room(p))[1].queries * p.q.group > kWarpRows;
  if (p.values.along_tokens) return kReadCost + (tile_rows > 64);
  if (p.format == Format::kPlain) return tile_rows > 64 ? 5 + two : kReadCost + wants_pacing(p);
  if (p.values.channels == 128) return two ? 8 : 5;
  return two ? 6 : kReadCost;
}

// Where few rows are the lesser part, a price that is too low would leave most SMs waiting for
// them, and one that is too high idles only a few.
inline Price price_of_few_rows(const PagedAttentionParams& p, int tile_rows) {
  const bool mixed = !has_few_rows(p), lesser = mixed && is_mostly_prefill(p);
  const bool slight = mixed && decode_share(p) < 0.2;
  const int margin = lesser || (slight && most_rows(p) <= kGroupRows) ? 2 : slight;
  const int tile = mixed ? mixed_tile_cost(p, tile_rows) + margin : kReadCost;
  return {lesser ? kItemCost * 8 / 5 : kItemCost, Divisor(tile), most_whole(p) / kReadCost * tile};
}

// One warpgroup's rows read as much as both's, but are done a sixth sooner, and over wide 16-bit
// tokens up to a third. That matters beside a prefill, unless they are the lesser part or paced.
inline void price_some_rows(const PagedAttentionParams& p, Tiling& tiling) {
  if (most_rows(p) <= kGroupRows || p.values.along_tokens || is_mostly_prefill(p)) return;
  if (wants_pacing(p)) return;
  const int tile = tiling.many.tile.value;
  tiling.some_rows = kGroupRows;
  const bool is_wide = key_bytes(p) > 2 * kLineBytes && decode_share(p) >= 1.0 / 3;
  const int saved = is_wide ? tile / 3 : (tile + 3) / 6;
  tiling.some = {tiling.many.item, Divisor(tile - saved), tiling.many.most_whole};
}

}  // namespace fmla::paged
