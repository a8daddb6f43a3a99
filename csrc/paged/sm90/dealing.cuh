// Whether a call is done sooner if its items are dealt out whole, from a roster. That spares the
// combine and the second start of each item that the line would cut, but shares less evenly.
//
// Times are rough. Their unit is that in which a lone SM reads 8 KiB, about 0.12 microseconds.
#pragma once

#include "paged/sm90/tiling.cuh"

namespace fmla::paged {

// A graph may be replayed with other lengths, which would lose up to an item's time.
constexpr int kLongestDealt = 2048;

// The items of a call under one tiling.
class Load {
 public:
  Load(const PagedAttentionParams& p, const Tiling& tiling) : processors_(p.processors) {
    for (const Crowd& crowd : crowds_of(p, p.longest)) {
      if (crowd.requests) add(p, tiling, crowd);
    }
  }

  int64_t items() const { return items_; }

  // A block begins a second item, and the combine follows. Cut items take longer over their tiles.
  double time_on_line() const {
    constexpr double kCombine = 8, kSlower = 1.25;
    return std::max(fixed_ / processors_, most_fixed_) + kSlower * tiles_ / processors_ +
           most_fixed_ + kCombine;
  }

  // The last turn of the deal has the shortest items, and may not have one for every block.
  double time_dealt() const {
    const double turns = 1.0 * items_ / processors_;
    const double even = (fixed_ + tiles_) / processors_;
    return std::max(longest_, even + (std::ceil(turns) - turns) * shortest_);
  }

 private:
  void add(const PagedAttentionParams& p, const Tiling& tiling, const Crowd& crowd) {
    const int rows = crowd.queries * p.q.group, bits = tiling.head_bits_of(rows);
    const bool few = rows <= tiling.few_rows, encoded = p.format != Format::kPlain;
    const int tile_rows = 1 << tiling.tile_bits, channels = p.keys.channels + p.values.channels;
    const double read = tile_rows * channels * (encoded ? 1 : 2) / 8192.0;
    const double tile =
        few ? read * (encoded ? 1.5 : 1) : std::max<double>(read, tiling.many.tile.value);
    const int results = (std::min(rows, 1 << tiling.row_bits) << bits) * p.values.channels;
    const double fixed = (few ? 14 : 20) + results * 5 / 8192.0;
    const auto time_for = [&](int64_t tokens) {
      return tile * std::ceil(std::max<double>(tokens, 1) / (tile_rows >> bits));
    };

    const int64_t items =
        int64_t{crowd.requests} * tiling.blocks_of(rows) * (p.q.cache_heads >> bits);
    const int64_t seen = crowd.tokens - (p.positions.right < 0 ? 0 : crowd.queries / 2);
    items_ += items, fixed_ += items * fixed, tiles_ += items * time_for(seen);
    most_fixed_ = std::max(most_fixed_, fixed);
    longest_ = std::max(longest_, fixed + time_for(p.longest));
    shortest_ = std::min(shortest_, fixed + time_for(2 * seen - p.longest));
  }

  int processors_;
  int64_t items_ = 0;
  double fixed_ = 0, tiles_ = 0;  // of all the items: to begin and finish them, and between
  double most_fixed_ = 0, longest_ = 0, shortest_ = HUGE_VAL;  // of one
};

// The quickest of a line and the ways to deal the same call.
inline Tiling quickest(const PagedAttentionParams& p, const Tiling& line) {
  const bool is_short = p.longest > 0 && p.longest <= std::max(kLongestDealt, 2 * p.q.queries);
  if (!p.memo.data || !is_short || !may_join_heads(p, p.scratch)) return line;
  Tiling best = line, tried = line;
  double least = Load(p, line).time_on_line();

  const Crowd others = crowds_of(p, p.longest)[1];
  // If not, the others differ, and may have more items than it seems.
  const bool is_even = p.q.queries + others.requests * others.queries == p.ragged.total_queries;
  const int rows = others.queries * p.q.group;
  const bool few = rows <= line.few_rows;
  const int most_joined = few ? (lie_by_token(p) ? kGroupWarps : 1) : rows <= kGroupRows ? 2 : 1;
  const int most_bits = std::countr_zero<uint32_t>(p.q.cache_heads | most_joined);
  tried.bands = 1, tried.least_last = 0;
  for (const int item_rows : {kItemRows, kGroupRows}) {
    tried.row_bits = std::countr_zero<uint32_t>(item_rows);
    for (int bits = 0; bits <= most_bits && Roster::has_room(p, tried); ++bits) {
      tried.head_bits = few ? bits : 0, tried.pair_rows = bits && !few ? kGroupRows : 0;
      const Load load(p, tried);
      if (load.time_dealt() >= least) continue;
      // Half the SMs are free while the kernel before still runs, and idle blocks would hold them.
      const bool fewer = is_even && 2 * load.items() <= p.processors;
      tried.dealt_parts = fewer ? load.items() : p.processors;
      least = load.time_dealt(), best = tried;
    }
  }
  return best;
}

}  // namespace fmla::paged
