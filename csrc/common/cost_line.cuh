// The line that a plan cuts. Requests lie on it end to end: each takes request_cost units, then
// one unit for each of its tiles. Part p runs from p * share to (p + 1) * share.
#pragma once

#include "common/divisor.cuh"

namespace fmla {

// An empty request has one tile, with no token in it, so that some block writes its result.
constexpr int tiles_of(int length) { return length > 0 ? (length - 1) / kTileTokens + 1 : 1; }

FMLA_DEVICE int64_t share_of(int64_t total, const Divisor& parts) {
  if (total <= INT32_MAX) return total ? parts.quotient(total - 1) + 1 : 1;
  return static_cast<uint64_t>(total - 1) / static_cast<uint32_t>(parts.value) + 1;
}

// The line is measured by a team of kWarps consecutive warps, which all make the same calls.
template <int kWarps>
FMLA_DEVICE uint32_t thread_in_team() {
  return threadIdx.x % (kWarps * kWarpSize);
}

template <int kWarps>
FMLA_DEVICE void sync_team() {
  sync_threads<2, kWarps * kWarpSize>();
}

// A place on the line, just before one tile of one request.
struct Cut {
  int request, tile;
};

// The cut `offset` units into a request. One within its fixed cost leaves the request whole.
FMLA_DEVICE Cut cut_at(int request, int64_t offset, int request_cost) {
  return {request, static_cast<int>(max(offset - request_cost, int64_t{0}))};
}

struct Prefix {
  int64_t before, total;
};

// The sum of `value` over this lane and the lower ones.
FMLA_DEVICE int64_t sum_up_to_lane(int64_t value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int64_t below = from_lane_below(value, distance);
    if (lane_id() >= distance) value += below;
  }
  return value;
}

// The sum of `value` over the lower threads, and over all.
template <int kWarps>
FMLA_DEVICE Prefix block_prefix(int64_t value, int64_t (&warp_sums)[kWarps]) {
  const int64_t inclusive = sum_up_to_lane(value);
  const int warp = uniform(static_cast<int>(thread_in_team<kWarps>() / kWarpSize));
  if (lane_id() == kWarpSize - 1) warp_sums[warp] = inclusive;
  sync_team<kWarps>();
  Prefix prefix{inclusive - value, 0};
  for (int other = 0; other < kWarps; ++other) {
    prefix.total += warp_sums[other];
    if (other < warp) prefix.before += warp_sums[other];
  }
  return prefix;
}

// The consecutive requests that one thread looks after, and where they start on the line.
struct Stretch {
  int begin, end;
  int64_t start, total;
};

template <int kWarps, class Cost>
FMLA_DEVICE Stretch lay_out(int requests, Cost cost, int64_t (&warp_sums)[kWarps]) {
  const uint32_t count = requests, each = count / (kWarps * kWarpSize) + 1;
  const int begin = min(thread_in_team<kWarps>() * each, count), end = min(begin + each, count);
  int64_t length = 0;
  for (int request = begin; request < end; ++request) length += cost(request);
  const Prefix prefix = block_prefix(length, warp_sums);
  return {begin, end, prefix.before, prefix.total};
}

}  // namespace fmla
