// Where a block's part of the line starts. Finding that and the first piece takes two microseconds,
// so in a small batch it is done while the kernel before is ending, from requests that are guessed.
// The guess is checked before the first piece is posted.
#pragma once

#include "paged/finder.cuh"

namespace fmla::paged {

class Start {
 public:
  FMLA_DEVICE void init() { checked_.init(1); }

  // One warpgroup calls both, with a barrier of the whole block between them.
  FMLA_DEVICE Sequence guess(const Work& work) {
    Sequence own{};
    if (!is_guessed(work)) {
      wait_for_previous_kernel();
    } else if (own_request() < work.batch.requests) {
      own = work.batch.sequence<true>(own_request());
    }
    PartFinder(work).find(blockIdx.x, starts_[0], warp_sums_, [&](int request) {
      return is_guessed(work) ? own : work.batch.sequence(request);
    });
    return own;
  }

  FMLA_DEVICE void check(const Work& work, const Sequence& guessed) {
    wait_for_previous_kernel();
    bool wrong = false;
    if (is_guessed(work)) {
      wrong = any_thread<2, kGroupThreads>(own_request() < work.batch.requests &&
                                           differ(guessed, work.batch.sequence(own_request())));
    }
    if (any_lane(wrong)) {
      PartFinder(work).find(blockIdx.x, starts_[1], warp_sums_,
                            [&](int request) { return work.batch.sequence(request); });
      sync_team<kGroupWarps>();
    }
    if (own_request() == 0) right_ = wrong, checked_.arrive_if(true);
  }

  // Calls visit(piece) for each piece of the part in turn, and returns where it started.
  template <class Visit>
  FMLA_DEVICE const PartStart& walk(const Work& work, Visit visit) const {
#pragma unroll 1
    for (int attempt = 0;; ++attempt) {
      const auto is_right = [&] {
        checked_.wait(0), wait_for_previous_kernel();
        return any_lane(attempt == right_);
      };
      work.walk(blockIdx.x, starts_[attempt], visit, is_right);
      if (is_right()) return starts_[attempt];
    }
  }

 private:
  // With a cutting, `find` writes the records.
  static FMLA_DEVICE bool is_guessed(const Work& work) {
    return work.batch.requests < kGroupThreads && !work.results.cutting.most;
  }

  static FMLA_DEVICE int own_request() { return thread_in_team<kGroupWarps>(); }

  static FMLA_DEVICE bool differ(const Sequence& a, const Sequence& b) {
    return (a.keys != b.keys) | (a.listed != b.listed) | (a.request.queries != b.request.queries) |
           (a.request.first_query != b.request.first_query);
  }

  PartStart starts_[2];
  int right_;  // which of them
  int64_t warp_sums_[kGroupWarps];
  Barrier checked_;
};

}  // namespace fmla::paged
