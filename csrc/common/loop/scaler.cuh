// The wide loop's loader for 8-bit and packed caches. It stages a tile's codes for the value warps
// to expand. Of a packed tile it also works out the factors, and converts the bfloat16 channels.
// It is then never idle, and each of its reads of shared memory costs a twentieth of a tile's time.
#pragma once

#include "common/loop/stager.cuh"

namespace fmla {

template <class Loop, class Source>
class Scaler : Stager<Loop, Source> {
  using Base = Stager<Loop, Source>;
  using Base::args_, Base::memory_, Base::warp_, Base::upper_, Base::lower_;
  using Storage = typename Loop::Storage;

 public:
  using Base::Base;
  static constexpr int kArrivals = 2 * kGroupArrivals;  // its own, and a value warpgroup's

  FMLA_DEVICE void run(uint32_t own_tokens) {
    this->start(own_tokens);
    if (!this->more()) return;
    int request = this->request_;
    announce_queries();  // the scorer fetches the first

    for (; this->more(); lower_.advance()) {
      const bool new_request = this->request_ != request;
      uint32_t present;
      const Token token = this->take(memory_.ring.note(lower_.count), present);
      stage(token, present);
      if (new_request) load_queries(++request);
      uint4 rope[kRopePieces];
      settle_unit(rope);
      memory_.ring.staged.arrive_for_warp();

      this->template wait_for_stage<kUpper>();
      if constexpr (Storage::kBlockScaled) convert_rope(rope);
      hand_over(1);
    }
  }

 private:
  static constexpr int kRopePieces = 4;  // of 8 channels, in a lane

  FMLA_DEVICE void load_queries(int request) {
    const QueryRows<Loop> rows = this->query_rows(request);
    rows.prefetch();
    this->template wait_for_stage<kUpper>();
    this->wait_for_query_buffer(request);
    rows.template load<kUpper>(memory_.upper[upper_.stage()]);
    rows.template load<kLower>(memory_.buffers.lower_queries[0]);
    announce_queries();
  }

  FMLA_DEVICE void announce_queries() {
    memory_.ring.queries_filled.arrive_after_copies();
    hand_over(2);
    if constexpr (Storage::kBlockScaled) unit_ = unit_exponent(-127);
  }

  FMLA_DEVICE void hand_over(int groups) {
    this->template filled<kUpper>().arrive_for_warp(groups);
    upper_.advance();
  }

  FMLA_DEVICE uint32_t staged(int row) const {
    return memory_.staging.address(warp_ * kWarpTokens + row);
  }

  // Only this warp reads its tokens' trailers, so those need not wait for the value warps.
  FMLA_DEVICE void stage(const Token& token, uint32_t present) {
    if constexpr (Storage::kBlockScaled) {
      gather_bytes<Storage, Storage::kCodeBytes, Storage::kBytes>(staged(0), token, present);
      gather_scales<Storage>(staged(0), token);
      commit_copies();
    }
    Barrier& landed = memory_.ring.staged;
    memory_.ring.expanded.wait(lower_.count % 2 ^ 1);
    announce(landed,
             this->template stage_bytes<Storage::kCodeBytes>(staged(0), token, present, landed));
  }

  FMLA_DEVICE void settle_unit(uint4 (&rope)[kRopePieces]) {
    const int previous_unit = unit_;
    if constexpr (Storage::kBlockScaled) write_factors(rope);
    if (threadIdx.x % kGroupThreads == 0) {
      TileNote& note = memory_.ring.note(lower_.count);
      note.unit = power_of_two(unit_);
      note.unit_change = power_of_two(previous_unit - unit_);
    }
  }

  // Also raises the unit until the whole tile fits float16. Within a segment it never falls, so
  // what has been summed only ever shrinks.
  FMLA_DEVICE void write_factors(uint4 (&rope)[kRopePieces]) {
    wait_copies<0>();
    sync_warp();
    const int row = fresh_lane_id() % kWarpTokens;
    float scales[Storage::kScales];
    Storage::read_scales(staged(row), scales);
    uint32_t largest_rope = 0;
#pragma unroll
    for (int i = 0; i < kRopePieces; ++i) {
      rope[i] = load_shared(staged(row) + Storage::kRopeAt + piece_of(i) * 16);
      largest_rope = largest_pair(largest_rope, rope[i]);
    }
    int4& exponents = memory_.exponents[lower_.stage()];
    reinterpret_cast<int*>(&exponents)[warp_] =
        max_over_warp(max(exponent_of_codes(scales), exponent_above_pair(largest_rope)));
    sync_load_group();
    unit_ = max(unit_, unit_exponent(largest_of(exponents)));
    if (fresh_lane_id() >= kWarpTokens) return;
#pragma unroll
    for (int i = 0; i < Storage::kScales; ++i) {
      const float factor = scales[i] * power_of_two(-unit_);
      const float rounded = Float16::unpack(Float16::pack(factor, 0)).x;
      memory_.factors[i][warp_ * kWarpTokens + row] =
          Float16::pack(factor, Storage::kScalesArePowersOfTwo ? factor : factor - rounded);
    }
  }

  // The two lanes of a token take turns, 16 channels at a time.
  static FMLA_DEVICE int piece_of(int i) {
    return i / 2 * 4 + fresh_lane_id() / kWarpTokens * 2 + i % 2;
  }

  FMLA_DEVICE void convert_rope(const uint4 (&rope)[kRopePieces]) {
    const auto target = this->template slab<kUpper>().view(Storage::kCodeChunks - kHalfChunks);
    const uint32_t first =
        target.piece(warp_ * kWarpTokens + fresh_lane_id() % kWarpTokens, piece_of(0));
#pragma unroll
    for (int i = 0; i < kRopePieces; ++i) {
      store_shared(first ^ (i / 2 * 4 + i % 2) * 16, to_float16(rope[i], power_of_two(-unit_)));
      sync_warp();  // or all would be unpacked at once, and spill
    }
  }

  int unit_ = 0;  // the exponent of the unit that expanded numbers count
};

}  // namespace fmla
