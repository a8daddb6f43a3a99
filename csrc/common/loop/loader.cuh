// The loader warpgroup for 16-bit caches. Eight tokens that are all present and lie together go
// as one box of the copy engine; any others are gathered 16 bytes a thread, with zeros in place of
// absent ones.
#pragma once

#include "common/loop/walker.cuh"

namespace fmla {

template <class Loop, class Source>
class Loader : Walker<Loop, Source> {
  using Base = Walker<Loop, Source>;
  using Base::args_, Base::memory_, Base::warp_, Base::upper_, Base::lower_;

 public:
  using Base::Base;
  static constexpr int kArrivals = kCopyArrivals;

  FMLA_DEVICE void run(uint32_t own_tokens) {
    // Given the registers, the next tile is found while the lower stage is still in use.
    constexpr bool kEarly = Base::kRoomy && !kBackToBack;
    this->start(own_tokens);
    int request = this->request_;
    Token token, next;
    uint32_t present, next_present;
    for (bool begins = true, more = this->more(); more;) {
      if (begins) begin_segment(request);
      if (!kEarly || lower_.count == 0) {
        token = this->take(memory_.ring.note(lower_.count), present);
      }
      if constexpr (kBackToBack) find_sources(token);
      const bool lower_is_free = kBackToBack && this->template is_stage_free<kLower>();

      this->template wait_for_stage<kUpper>();
      pace<kUpper>();
      int box_bytes = load_tokens<kUpper>(token, present);
      this->template hand_over_copies<kUpper>(box_bytes);

      more = this->more();
      const int next_request = this->request_;
      if (kEarly && more) next = this->take(memory_.ring.note(lower_.count + 1), next_present);

      if (!kBackToBack || !any_lane(lower_is_free)) this->template wait_for_stage<kLower>();
      pace<kLower>();
      box_bytes = load_tokens<kLower>(token, present);
      if (Loop::kQueriesInRing && begins && lower_.count > 0) {
        this->wait_for_query_buffer(request);
        load_queries<kLower>(this->query_rows(request), memory_.buffers.lower_queries[0]);
      }
      this->template hand_over_copies<kLower>(box_bytes);

      begins = next_request != request;
      request = next_request;
      if (kEarly) token = next, present = next_present;
    }
  }

 private:
  // In a prefill of few rows these copies set the pace. A shuffle or a wait queues behind them, so
  // none should stand between a tile's halves.
  static constexpr bool kBackToBack = kMayPrefill<Loop, Source> && Loop::kRows < 64;

  FMLA_DEVICE void find_sources(const Token& token) {
#pragma unroll
    for (int i = 0; i < kWarpTokens / kPassRows; ++i)
      sources_[i] = this->source_of(token, i * kPassRows);
  }

  FMLA_DEVICE void begin_segment(int request) {
    if (lower_.count == 0) {  // the scorer fetches these queries
      if constexpr (Loop::kQueriesInRing) this->template hand_over_copies<kUpper>(0);
      return;
    }
    const QueryRows<Loop> rows = this->query_rows(request);
    const int buffer = this->segment_of(request) % Loop::kQueryBuffers;
    // A query buffer's last user is two segments back, so at least as far as a lower stage's.
    this->template wait_for_stage<Loop::kQueriesInRing ? kUpper : kLower>();
    load_queries<kUpper>(rows, memory_.upper_queries(upper_.stage(), buffer));
    if constexpr (Loop::kQueriesInRing) {
      this->template hand_over_copies<kUpper>(0);
      kMayPrefill<Loop, Source> ? rows.prefetch_lower(L2Policy::kEvictFirst) : rows.prefetch();
    } else {
      load_queries<kLower>(rows, memory_.buffers.lower_queries[buffer]);
    }
  }

  // One tile in flight keeps the memory busy, and more make the SMs' shares of it uneven. The wide
  // loop waits only for its first tile, after which the products set the pace.
  template <Half kHalf>
  FMLA_DEVICE void pace() {
    if constexpr (kMayPrefill<Loop, Source>) {
      return;  // its tokens mostly come from L2
    } else if constexpr (Loop::kRows < 64) {
      fmla::pace(memory_.ring.filled[kHalf], this->template cursor<kHalf>(), true);
    } else if (kHalf == kUpper && lower_.count == 1) {
      memory_.ring.filled[kLower][0].wait(0);
    }
  }

  template <Half kHalf, class Target>
  FMLA_DEVICE void load_queries(const QueryRows<Loop>& rows, const Target& slab) const {
    if constexpr (kMayPrefill<Loop, Source>) {
      rows.template load<kHalf>(slab, L2Policy::kEvictFirst);
    } else {
      rows.template load<kHalf>(slab);
    }
  }

  // Returns the bytes that the copy engine will deliver for this warp.
  template <Half kHalf>
  FMLA_DEVICE int load_tokens(const Token& token, uint32_t present) {
    constexpr int kChunks = chunks_of(kHalf, Loop::kChunks);
    const auto& slab = this->template slab<kHalf>();
    int box_bytes = 0;
#pragma unroll
    for (int first = 0; first < kWarpTokens; first += 8) {
      if constexpr (Source::kMayHaveBoxes) {
        if (args_.source.boxes && (present >> first & 0xff) == 0xff) {
          this->template load_box<kHalf>(token, first, slab.piece(warp_ * kWarpTokens + first, 0),
                                         this->template filled<kHalf>());
          box_bytes += kChunks * kAtomBytes;
          continue;
        }
      }
#pragma unroll
      for (int pass = first; pass < first + 8; pass += kPassRows) {
        const std::byte* const source =
            kBackToBack ? sources_[pass / kPassRows] : this->source_of(token, pass);
        this->template gather<kChunks * kChunkBytes>(
            slab, pass, source + kHalf * kHalfChunks * kChunkBytes, present);
      }
    }
    return box_bytes;
  }

  const std::byte* sources_[kWarpTokens / kPassRows];  // by pass, if kBackToBack
};

}  // namespace fmla
