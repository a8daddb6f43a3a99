// Copies rows that each have a page of their own. A copier competes with the attenders for every
// instruction, so keys and values share one exchange of a row's page, and an address is a product.
#pragma once

#include <utility>

#include "paged/sm90/layouts.cuh"

namespace fmla::paged {

inline bool may_gather(const PagedAttentionParams& p) {
  const auto suits = [](const Pages& pages) {
    return pages.channel_stride_bytes == kRunBytes &&
           std::in_range<uint32_t>(pages.page_stride_bytes);
  };
  return p.table.page_size == 1 && suits(p.keys) && suits(p.values);
}

// A lane's share of 32 rows of keys or values. A team of lanes takes as many rows as it has lanes.
template <class Layout>
class Gather {
 public:
  static constexpr int kTeam = std::min(Layout::kRuns, kLineRuns);

  FMLA_DEVICE Gather(const Pages& pages, uint32_t own_row, int head, uint32_t tile = 0)
      : run_(own_row % kTeam),
        target_(tile + Layout::offset(own_row - run_, run_)),
        source_(pages.data + head * pages.head_stride_bytes + run_ * kRunBytes),
        stride_(pages.page_stride_bytes) {}

  FMLA_DEVICE Gather moved(uint32_t bytes) const {
    Gather other = *this;
    other.target_ += bytes;
    return other;
  }

  // The team's row first + i, which becomes zeros if its page is negative. The two numbers have no
  // bit in common.
  FMLA_DEVICE void copy(int first, int i, int page) const {
    const uint32_t target = rows_on(rows_on(target_, first), i);
    unrolled<(Layout::kRuns + kLineRuns - 1) / kLineRuns>([&]<int kLine>() {
      constexpr int kOn = kLine * kLineRuns;
      if (kOn + kTeam > Layout::kRuns && kOn + run_ >= Layout::kRuns) return;
      copy_async_of_row<kLine * kLineBytes>(Layout::runs_on(target, kOn), source_, page, stride_);
    });
  }

 private:
  static FMLA_DEVICE uint32_t rows_on(uint32_t address, int rows) {
    return (address ^ Layout::swizzle(rows) * kRunBytes) + rows * Layout::kPitch;
  }

  const uint32_t run_;
  uint32_t target_;
  const std::byte* const source_;
  const uint32_t stride_;
};

// A burst of copies holds up the products of the attenders that share this warp's scheduler, and
// their warpgroups wait for them. So after every kBurst rows, an exchange waits behind the copies.
template <int kBurst, class Layout>
FMLA_DEVICE void gather_rows(int own_page, const Gather<Layout>& one, const auto&... others) {
  constexpr int kTeam = Gather<Layout>::kTeam, kRows = std::min(kBurst, kTeam);
  static_assert(((std::decay_t<decltype(others)>::kTeam == kTeam) && ...) && kTeam % kRows == 0);
#pragma unroll 1
  for (int first = 0; first < kTeam; first += kRows) {
    int pages[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) pages[i] = from_team<kTeam>(own_page, first + i);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      one.copy(first, i, pages[i]), (others.copy(first, i, pages[i]), ...);
  }
}

}  // namespace fmla::paged
