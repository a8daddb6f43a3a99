// How the copiers bring a piece's queries nearer before the attenders need them.
#pragma once

#include "paged/sm90/filler.cuh"

namespace fmla::paged {

FMLA_DEVICE const std::byte* query_of(const ItemResults& results, const Row& row) {
  return static_cast<const std::byte*>(results.q.nope.data) +
         (row.live ? 2 * row.offset(results.q.nope) : 0);
}

// Into a stage. One copier calls it.
template <class Shape>
FMLA_DEVICE void copy_queries(const Filler<Shape>& filler, const Item& item) {
  const ItemResults& results = filler.args.work.results;
  filler.memory.stages.wait_for_room(filler.stage);
#pragma unroll 1
  for (int first = 0; first < 2 * kGroupRows; first += kWarpSize) {
    const Row row = item.row(results.group, first + fresh_lane_id());
    copy_rows<typename Shape::StagedQueries>(query_of(results, row), kRunBytes,
                                             filler.memory.keys(filler.stage), first,
                                             lanes_where(row.live));
  }
  filler.fill(0);
}

// Into L2. Each copier calls it, with its own index.
template <class Shape>
FMLA_DEVICE void prefetch_queries(const ItemResults& results, const Item& item, int index) {
#pragma unroll 1
  for (int first = index * kWarpSize; any_lane(first < item.indices());
       first += kCopiers * kWarpSize) {
    const Row row = item.row(results.group, first + fresh_lane_id());
    if (row.live) prefetch_row<typename Shape::StagedQueries>(query_of(results, row));
    sync_warp();
  }
}

}  // namespace fmla::paged
