// Writes a block's marks in the timeline of a call, if it has one.
#pragma once

#include "common/rows.cuh"
#include "common/sm90/warp.cuh"

namespace fmla {

// The same on every SM. It counts in steps of 32 on Hopper.
FMLA_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

FMLA_DEVICE int processor_id() {
  int id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

// It lives in shared memory, so that it costs no register. Only thread kThread touches it.
template <int kThread>
struct Recorder {
  int items, tiles;  // so far

  // Whole warps call it, and the thread runs `step`. Without a timeline it is one uniform branch.
  template <class Step>
  static FMLA_DEVICE void when_on(const Timeline& timeline, Step step) {
    if (!timeline.marks) return;
    if (threadIdx.x == kThread) step();
    sync_warp();
  }

  FMLA_DEVICE void begin(const Timeline& timeline) {
    items = tiles = 0;
    mark(timeline, processor_id(), gridDim.x);
  }

  FMLA_DEVICE void end_item(const Timeline& timeline, const Queries& q, const Request& request,
                            int item_tiles) {
    ++items, tiles += item_tiles;
    mark(timeline, request.batch * q.queries + request.first_query, item_tiles);
  }

 private:
  FMLA_DEVICE void mark(const Timeline& timeline, int first, int second) const {
    const int64_t index = int64_t{items} * gridDim.x + blockIdx.x;
    if (index < timeline.capacity) timeline.marks[index] = {nanoseconds(), {first, second}};
  }
};

}  // namespace fmla
