// Where a block's part of the line starts. Finding that and the first piece takes two microseconds,
// so in a small batch it is done while the kernel before is ending, from requests that are guessed.
// The guess is checked before the first piece is posted. A filled memo spares all of that.
#pragma once

#include "paged/finder.cuh"
#include "paged/sm90/memo.cuh"

namespace fmla::paged {

class Start {
 public:
  static constexpr int kFinders = 2 * kGroupWarps;

  FMLA_DEVICE void init() { checked_.init(1); }

  // In place of `find`. The warp that called `init` calls it, before a barrier of the whole block.
  FMLA_DEVICE void recall(const Opening& noted) {
    copy_by_warp(noted, opening_);
    right_ = 0, checked_.arrive_if(lane_id() == 0);
  }

  FMLA_DEVICE const Piece& recalled_piece() const { return opening_.first; }

  // The attenders call it. It calls meet(), a barrier of the whole block, once it has a guess.
  // A loop keeps the finder's code to one copy: with two, small calls take half a microsecond more.
  template <bool kMayTryApart, class Meet>
  FMLA_DEVICE void find(const Work& work, int part, Meet meet) {
    const bool reads = is_guessed(work) && own_request() < work.batch.requests;
    if (!is_guessed(work)) wait_for_previous_kernel();
    Sequence own = reads ? work.batch.sequence<true>(own_request()) : Sequence{};
    int attempt = 0;
#pragma unroll 1
    for (;; attempt = uniform(1)) {
      PartFinder(work).find<kMayTryApart>(part, found(attempt), warp_sums_, [&](int request) {
        return is_guessed(work) ? own : work.batch.sequence(request);
      });
      if (attempt) {
        sync_team<kFinders>();
        break;
      }
      meet();
      wait_for_previous_kernel();
      if (!is_guessed(work)) break;
      const Sequence guessed = own;
      if (reads) own = work.batch.sequence(own_request());
      if (!any_lane(any_thread<2, kFinders * kWarpSize>(differ(guessed, own)))) break;
    }
    if (own_request() == 0) right_ = attempt, checked_.arrive_if(true);
  }

  // Calls visit(piece) for each piece of the part in turn, and returns where it started.
  template <class Visit>
  FMLA_DEVICE const PartStart& walk(const Work& work, int part, Visit visit) {
#pragma unroll 1
    for (int attempt = 0;; ++attempt) {
      const auto is_right = [&] {
        checked_.wait(0), wait_for_previous_kernel();
        return any_lane(attempt == right_);
      };
      work.walk(part, found(attempt), visit, is_right);
      if (is_right()) return found(attempt);
    }
  }

  // After `meet`. It may be wrong, but its sequence lies within the table.
  FMLA_DEVICE const PartStart& guess() const { return opening_.start; }

 private:
  // With a cutting, `find` writes the records.
  static FMLA_DEVICE bool is_guessed(const Work& work) {
    return work.batch.requests < kFinders * kWarpSize && !work.results.cutting.most;
  }

  static FMLA_DEVICE int own_request() { return thread_in_team<kFinders>(); }

  static FMLA_DEVICE bool differ(const Sequence& a, const Sequence& b) {
    return (a.keys != b.keys) | (a.listed != b.listed) | (a.request.queries != b.request.queries) |
           (a.request.first_query != b.request.first_query);
  }

  FMLA_DEVICE PartStart& found(int attempt) { return attempt ? second_ : opening_.start; }

  Opening opening_;  // `find` sets only its start
  PartStart second_;
  int right_;  // which attempt
  int64_t warp_sums_[kFinders];
  Barrier checked_;
};

}  // namespace fmla::paged
