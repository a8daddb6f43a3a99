// How a block learns its part of the batch: from its row of the plan if that is exactly what the
// scheduler would write for today's lengths, and from the lengths otherwise. All blocks therefore
// agree, whatever the plan holds.
#pragma once

#include "common/cost_line.cuh"

namespace fmla {

struct DividedSharing : Sharing {
  Divisor by_parts;
};

struct Share {
  Cut begin, end;       // the end is exclusive
  int64_t begin_start;  // where the request of `begin` starts on the line
  int64_t length;       // of every part

  FMLA_DEVICE int segments() const { return end.request - begin.request + (end.tile > 0); }
};

struct PlacedCut {
  Cut cut;
  int64_t start;  // of its request
};

FMLA_DEVICE Share share_between(const Sharing& sharing, PlacedCut begin, PlacedCut end,
                                int64_t length) {
  const auto moved = [&](Cut cut) {
    return sharing.split ? cut : Cut{cut.request + (cut.tile > 0), 0};
  };
  return {moved(begin.cut), moved(end.cut), begin.start, length};
}

template <int kWarps>
class ShareFinder {
 public:
  // A team of kWarps warps calls it. `tiles(request)` counts a request's tiles.
  template <class Tiles>
  FMLA_DEVICE Share find(const DividedSharing& sharing, int part, Tiles tiles) {
    const auto cost = [&](int request) { return sharing.request_cost + tiles(request); };
    PlacedCut ends[2];
    int64_t share;
    if (!sharing.plan || !follow_plan(sharing, part, cost, ends, share)) {
      search(sharing, part, cost, ends, share);
    }
    return share_between(sharing, ends[0], ends[1], share);
  }

 private:
  // Three sums settle whether a row is right: all costs, and those before each of its two cuts.
  template <class Cost>
  FMLA_DEVICE bool follow_plan(const DividedSharing& sharing, int part, Cost cost,
                               PlacedCut (&ends)[2], int64_t& share) {
    const int32_t* row = sharing.plan + part * kPlanColumns;
    const Cut cuts[2] = {{row[0], row[1]}, {row[2], row[3]}};
    int64_t sums[3] = {};
    for (uint32_t request = thread_in_team<kWarps>(); request < sharing.requests;
         request += kWarps * kWarpSize) {
      const int units = cost(request);
      sums[0] += request < cuts[0].request ? units : 0;
      sums[1] += request < cuts[1].request ? units : 0;
      sums[2] += units;
    }
    int costs[2] = {};
    for (int side = 0; side < 2; ++side) {
      if (cuts[side].request < 0 || cuts[side].request >= sharing.requests) continue;
      costs[side] = cost(cuts[side].request);
    }
    sum_over_block(sums);

    share = share_of(sums[2], sharing.by_parts);
    bool right = true;
    for (int side = 0; side < 2; ++side) {
      const Cut cut = cuts[side];
      const int64_t offset = min((part + side) * share, sums[2]) - sums[side];
      const bool inside = cut.request >= 0 && cut.request < sharing.requests;
      right &= inside ? offset >= 0 && offset < costs[side]
                      : cut.request == sharing.requests && offset == 0;
      right &= cut.tile == cut_at(cut.request, offset, sharing.request_cost).tile;
      ends[side] = {cut, sums[side]};
    }
    return right;
  }

  template <class Cost>
  FMLA_DEVICE void search(const DividedSharing& sharing, int part, Cost cost, PlacedCut (&ends)[2],
                          int64_t& share) {
    const Stretch stretch = lay_out(sharing.requests, cost, stretch_sums_);
    share = share_of(stretch.total, sharing.by_parts);
    int64_t start = stretch.start;
    for (int request = stretch.begin; request < stretch.end; ++request) {
      const int units = cost(request);
      for (int side = 0; side < 2; ++side) {
        const int64_t offset = (part + side) * share - start;
        if (offset >= 0 && offset < units) {
          found_[side] = {cut_at(request, offset, sharing.request_cost), start};
        }
      }
      start += units;
    }
    sync_team<kWarps>();
    for (int side = 0; side < 2; ++side) {
      const bool inside = (part + side) * share < stretch.total;
      ends[side] = inside ? found_[side] : PlacedCut{{sharing.requests, 0}, stretch.total};
    }
  }

  FMLA_DEVICE void sum_over_block(int64_t (&sums)[3]) {
    for (int i = 0; i < 3; ++i) {
      const int64_t sum = sum_over_warp(sums[i]);
      if (lane_id() == 0) plan_sums_[i][thread_in_team<kWarps>() / kWarpSize] = sum;
    }
    sync_team<kWarps>();
    for (int i = 0; i < 3; ++i) {
      sums[i] = 0;
      for (const int64_t sum : plan_sums_[i]) sums[i] += sum;
    }
  }

  alignas(16) int64_t plan_sums_[3][kWarps], stretch_sums_[kWarps];
  PlacedCut found_[2];
};

}  // namespace fmla
