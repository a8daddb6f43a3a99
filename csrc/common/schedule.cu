// The tile scheduler: one block, in which each thread places the cuts that fall in its own stretch
// of requests. Two block-wide scans and the launch itself bound it.
#include "common/cost_line.cuh"

namespace fmla {
namespace {

constexpr int kThreads = 512;

struct Arguments : ScheduleParams {
  Divisor by_parts;
};

// Cut `index` ends one part and begins the next.
FMLA_DEVICE void store_cut(const ScheduleParams& p, int index, Cut cut) {
  Cut* const rows = reinterpret_cast<Cut*>(p.plan);
  constexpr int kRowCuts = kPlanColumns / 2;
  if (index > 0) rows[(index - 1) * kRowCuts + 1] = cut;
  if (index < p.parts) rows[index * kRowCuts] = cut;
}

__global__ void __launch_bounds__(kThreads) schedule_kernel(const Arguments p) {
  __shared__ int64_t cost_sums[kThreads / kWarpSize], split_sums[kThreads / kWarpSize];
  let_next_kernel_start();
  wait_for_previous_kernel();

  const auto cost = [&](int request) { return p.request_cost + tiles_of(p.lengths[request]); };
  const Stretch stretch = lay_out(p.requests, cost, cost_sums);
  const int64_t share = share_of(stretch.total, p.by_parts);

  // Calls on_cut(index, cut) for each cut of the stretch, and on_request after each request's.
  const auto walk = [&](auto on_cut, auto on_request) {
    int64_t start = stretch.start;
    int index = (start + share - 1) / share;
    for (int request = stretch.begin; request < stretch.end; ++request) {
      const int64_t end = start + cost(request);
      for (; index * share < end; ++index) {
        on_cut(index, cut_at(request, index * share - start, p.request_cost));
      }
      on_request(request);
      start = end;
    }
  };

  int splits = 0;
  walk(
      [&](int index, Cut cut) {
        store_cut(p, index, cut);
        splits += cut.tile > 0;
      },
      [&](int) { ++splits; });
  splits = block_prefix(splits, split_sums).before;
  walk([&](int, Cut cut) { splits += cut.tile > 0; },
       [&](int request) { p.num_splits[request + 1] = ++splits; });

  if (threadIdx.x == 0) p.num_splits[0] = 0;
  for (int index = threadIdx.x; index <= p.parts; index += kThreads) {
    if (index * share >= stretch.total) store_cut(p, index, {p.requests, 0});
    if (index < p.parts) reinterpret_cast<int4*>(p.plan + index * kPlanColumns)[1] = {};
  }
}

}  // namespace

void launch_schedule(const ScheduleParams& params, Stream stream) {
  launch<schedule_kernel>({.grid = 1, .threads = kThreads},
                          Arguments{params, Divisor(params.parts)}, stream);
}

}  // namespace fmla
