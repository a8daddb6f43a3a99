// Sorts the items of a paged-attention call by their cost. The order follows from the requests
// alone, so calls that fill one memo at once write the same roster.
#include "paged/sm90/memo.cuh"

namespace fmla::paged {
namespace {

constexpr int kRosterWarps = 8;

struct RosterArguments {
  Work work;
  Memo memo;
  int slots;
};

// A block of rows, which is an item for each set of cache heads. An unused slot has no sets.
struct RowBlock {
  int request, block, cost, sets, head_bits;
};

FMLA_DEVICE RowBlock block_in(const Work& work, int slot) {
  const auto first_slot = [&](int request) -> int {
    const int64_t queries = work.batch.ragged.query_starts[request];
    return Roster::slots_before(request, queries * work.results.group.value, work.tiling.row_bits);
  };
  int request = 0;
  for (int step = std::bit_floor(uint32_t{Roster::kMostSlots - 1}); step; step /= 2) {
    if (request + step < work.batch.requests && first_slot(request + step) <= slot) request += step;
  }
  const Sequence s = work.batch.sequence(request);
  const int block = slot - first_slot(request), head_bits = work.head_bits_of(s);
  if (block >= work.tiling.blocks_of(work.rows_of(s))) return {};
  return {request, block, work.cost_of(s, block), work.results.q.cache_heads >> head_bits,
          head_bits};
}

// Where the item that has so many ahead of it is listed. If a few parts must take one item more
// than the others, they may take all the shortest, while the rest are dealt among the others.
FMLA_DEVICE int place_of(int ahead, int items, int parts, int longest, int shortest) {
  const int turns = items / parts, extra = items - turns * parts, others = parts - extra;
  if (turns < 2 || int64_t{longest - shortest} * turns * extra >= int64_t{shortest} * parts) {
    return ahead;
  }
  const bool is_long = ahead < turns * others;
  const int hands = is_long ? others : extra, number = is_long ? ahead : ahead - turns * others;
  const int turn = number / hands, hand = Listing::dealt(number - turn * hands, turn, hands);
  const int part = Listing::dealt(is_long ? extra + hand : hand, turns, parts);
  return Listing::number_of(part, turn, parts);
}

// Every block prices all the slots, and then each warp places the items of one.
__global__ void __launch_bounds__(kRosterWarps* kWarpSize)
    roster_kernel(const RosterArguments args) {
  __shared__ RowBlock blocks[Roster::kMostSlots];
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int slot = threadIdx.x; slot < args.slots; slot += blockDim.x) {
    blocks[slot] = block_in(args.work, slot);
  }
  __syncthreads();
  const int slot = blockIdx.x * kRosterWarps + warp_id();
  if (slot >= args.slots) return;

  const RowBlock own = blocks[slot];
  int ahead = 0, all = 0, longest = 0, shortest = INT_MAX;
  for (int other = lane_id(); other < args.slots; other += kWarpSize) {
    const int cost = blocks[other].cost, sets = blocks[other].sets;
    if (!sets) continue;
    all += sets, longest = max(longest, cost), shortest = min(shortest, cost);
    if (cost > own.cost || (cost == own.cost && other < slot)) ahead += sets;
  }
  ahead = sum_over_warp(ahead), all = sum_over_warp(all);
  longest = max_over_warp(longest), shortest = -max_over_warp(-shortest);
  Roster& roster = MemoContents::of(args.memo).roster;
  if (slot == 0 && lane_id() == 0) roster.count = all;
  for (int set = lane_id(); set < own.sets; set += kWarpSize) {
    const int place = place_of(ahead + set, all, args.work.results.parts, longest, shortest);
    roster.entries[place] = {static_cast<uint16_t>(own.request), static_cast<uint16_t>(own.block),
                             set << own.head_bits};
  }
}

}  // namespace

void launch_roster(const PagedAttentionParams& p, const Work& work, Stream stream) {
  const int slots = Roster::slots_of(p, work.tiling);
  launch<roster_kernel>(
      {.grid = dim3((slots - 1) / kRosterWarps + 1), .threads = kRosterWarps * kWarpSize},
      RosterArguments{work, p.memo, slots}, stream);
}

}  // namespace fmla::paged
