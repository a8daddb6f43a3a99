// Finds where a part of the line begins. A thread measures whole requests, but a long prefill has
// hundreds of items, which a lone thread would take microseconds to add up: its warp helps.
#pragma once

#include "paged/work.cuh"

namespace fmla {

class PartFinder {
 public:
  explicit FMLA_DEVICE PartFinder(const Work& work) : work_(work) {}

  // A team of kWarps warps calls it, and may read `start` after its next barrier. With fewer
  // requests than threads, each thread asks `sequence` only for the one with its own number.
  template <bool kMayTryApart, int kWarps, class Read>
  FMLA_DEVICE void find(int part, PartStart& start, int64_t (&warp_sums)[kWarps],
                        Read sequence) const {
    const Divisor& by_parts = work_.by_parts;
    const uint32_t requests = work_.batch.requests, each = requests / (kWarps * kWarpSize) + 1;
    const uint32_t first = thread_in_team<kWarps>() * each;
    const auto measure = [&](uint32_t request) {
      return cost_of(request < requests ? sequence(request) : Sequence{});
    };
    Cost last{};  // a thread seldom has more than one request, so this is worth remembering
    int64_t length = 0;
    for (uint32_t i = 0; i < each; ++i) {
      const uint32_t request = first + i;
      if (work_.results.cutting.most && request < requests &&
          request - by_parts.quotient(request) * by_parts.value == part) {
        work_.record_cuts(request);
      }
      length += (last = measure(request)).total();
    }
    const auto [before, total] = block_prefix(length, warp_sums);
    const int64_t share = max(share_of(total, by_parts), int64_t{work_.tiling.least_share});
    const int band = by_parts.quotient(part), first_head = band * work_.band_heads;
    const bool tries_apart = kMayTryApart && work_.tiling.tries_apart && each == 1;
    if (tries_apart && find_apart(part, band, share, last, start, warp_sums)) return;
    const int64_t begin = part * share, in_band = (part - band * by_parts.value) * share;
    if (thread_in_team<kWarps>() == 0 && in_band >= total) start = past_the_end(part, share);

    int64_t distance = in_band - before;  // from the start of a request to that of the part
    const auto lies_within = [&](int64_t extent) { return distance >= 0 && distance < extent; };
    if (!any_lane(lies_within(length))) return;
    for (uint32_t i = 0; i < each; ++i) {
      const Cost cost = i + 1 == each ? last : measure(first + i);
      const bool holds = lies_within(cost.total());
      const int sets = holds ? static_cast<uint64_t>(distance) / cost.of_heads : 0;
      const int64_t in_set = distance - sets * cost.of_heads;
      Passed passed{};
      help(holds && blocks_of(cost.sequence) > 1, cost.sequence,
           [&](const Sequence& s, int lane) { passed = items_within(s, from_lane(in_set, lane)); });
      if (holds) {
        start = {.share = share,
                 .position = begin - in_set + passed.cost,
                 .request = static_cast<int>(first + i),
                 .head = first_head + (sets << cost.head_bits),
                 .first_row = passed.items << work_.tiling.row_bits,
                 .first_head = first_head,
                 .sequence = cost.sequence};
      }
      if (any_lane(holds)) return;
      distance -= cost.total();
    }
  }

 private:
  struct Cost {
    int64_t of_heads;  // of the items of one set of cache heads
    int head_bits, sets;
    Sequence sequence;

    FMLA_DEVICE int64_t total() const { return of_heads * sets; }
  };

  struct Passed {
    int items;
    int64_t cost;
  };

  // Gives each item as many parts as its tiles fill shares, and so a line of its own: no part then
  // pays for two items, and few items are cut. The share counts fixed costs too, so a smaller one
  // is tried first. A larger one is tried last, if it leaves every item whole and so spares the
  // merge. False if there are not parts enough.
  template <int kWarps>
  FMLA_DEVICE bool find_apart(int part, int band, int64_t share, const Cost& own, PartStart& start,
                              int64_t (&warp_sums)[kWarps]) const {
    constexpr int kMostShare = 1 << 20;
    if (any_lane(share > kMostShare)) return false;
    const Sequence& s = own.sequence;
    const Price& price = work_.price_of(s);
    const auto cost_of_tiles = [&](int block) { return work_.cost_of(s, block) - price.item; };
    uint32_t most_share;
    const auto parts_for = [&](uint32_t cost) { return (cost - 1) / most_share + 1; };
    const uint32_t blocks = blocks_of(s), parts = work_.by_parts.value;
    const uint32_t longest = blocks ? cost_of_tiles(blocks - 1) : 1;
    uint32_t each, wanted;
    Prefix sums;  // of the parts wanted
#pragma unroll 1
    for (int eighths = 7;; ++eighths) {
      const bool whole = eighths > 8;
      most_share = whole ? share + work_.tiling.many.item * 3 / 2
                         : max(static_cast<int>(share) * eighths / 8, work_.tiling.least_share);
      each = whole && longest > most_share ? parts + 1 : parts_for(longest);
      wanted = min(int64_t{each} * blocks * own.sets, int64_t{parts + 1});
      sync_team<kWarps>();
      sums = block_prefix(wanted, warp_sums);
      if (any_lane(sums.total <= parts)) break;
      if (any_lane(whole)) return false;
    }

    const uint32_t in_band = part - band * parts, rank = in_band - sums.before;
    if (thread_in_team<kWarps>() == 0 && in_band >= sums.total) {
      start = past_the_end(part, share);
    }
    if (rank < wanted) {
      const uint32_t item = rank / each, set = item / blocks, block = item - set * blocks;
      const uint32_t cost = cost_of_tiles(block);
      const int earlier = rank - item * each;  // parts of this item
      const int own_share =
          max((cost - 1) / min(each, parts_for(cost)) + 1, static_cast<uint32_t>(price.tile.value));
      const int first_head = band * work_.band_heads;
      start = {.share = own_share,
               .position = int64_t{own_share} * (part - earlier) - price.item,
               .request = static_cast<int>(thread_in_team<kWarps>()),
               .head = first_head + static_cast<int>(set << own.head_bits),
               .first_row = static_cast<int>(block << work_.tiling.row_bits),
               .first_head = first_head,
               .alone = true,
               .sequence = s};
      if (cost <= int64_t{earlier} * own_share) start = past_the_end(part, share);
    }
    return true;
  }

  FMLA_DEVICE PartStart past_the_end(int part, int64_t share) const {
    return {.share = share, .position = part * share, .request = work_.batch.requests};
  }

  // For each lane that `asks`, the whole warp calls body(its counts of queries and keys, lane).
  template <class Body>
  static FMLA_DEVICE void help(bool asks, const Sequence& own, Body body) {
    for (auto lanes = lanes_where(asks); lanes; lanes &= lanes - 1) {
      const int lane = first_lane(lanes);
      body(Sequence{{0, 0, from_lane(own.request.queries, lane)}, from_lane(own.keys, lane)}, lane);
    }
  }

  FMLA_DEVICE int blocks_of(const Sequence& s) const {
    return work_.tiling.blocks_of(work_.rows_of(s));
  }

  FMLA_DEVICE int64_t items_cost(const Sequence& s, int begin, int end, int step = 1) const {
    int64_t sum = 0;
#pragma unroll 1
    for (int block = begin; block < end; block += step) sum += work_.cost_of(s, block);
    return sum;
  }

  // A whole warp calls it. Helping one request takes about as long as two items of each.
  FMLA_DEVICE Cost cost_of(const Sequence& own) const {
    const int blocks = blocks_of(own), head_bits = work_.head_bits_of(own);
    Cost cost{blocks ? work_.cost_of(own, 0) : 0, head_bits, work_.band_heads >> head_bits, own};
    const auto several = lanes_where(blocks > 1);
    if (!several) return cost;
    const bool is_long = blocks > 2 * count_lanes(several);
    cost.of_heads += items_cost(own, 1, is_long ? 0 : blocks);
    help(is_long, own, [&](const Sequence& s, int lane) {
      const int64_t sum = sum_over_warp(items_cost(s, 1 + lane_id(), blocks_of(s), kWarpSize));
      if (lane_id() == lane) cost.of_heads += sum;
    });
    return cost;
  }

  // The items of a head that end within `distance` of its start. A whole warp calls it.
  FMLA_DEVICE Passed items_within(const Sequence& s, int64_t distance) const {
    const int blocks = blocks_of(s), each = static_cast<uint32_t>(blocks - 1) / kWarpSize + 1;
    const int begin = lane_id() * each, end = min(begin + each, blocks);
    const int64_t own = items_cost(s, begin, end);
    int64_t position = sum_up_to_lane(own) - own;
    Passed passed{};
#pragma unroll 1
    for (int block = begin; block < end; ++block) {
      const int cost = work_.cost_of(s, block);
      position += cost;
      if (position <= distance) ++passed.items, passed.cost += cost;
    }
    return {static_cast<int>(sum_over_warp(passed.items)), sum_over_warp(passed.cost)};
  }

  const Work& work_;
};

}  // namespace fmla
