// The wide loop's loader for 8-bit and packed caches. Each warp stages its 16 tokens as they are
// stored, and expands them into the ring. As soon as a half has left the staging rows, the same
// half of the next tile is requested into them, so a tile's worth of bytes is always in flight.
#pragma once

#include "common/loop/stager.cuh"

namespace fmla {

template <class Loop, class Source>
class Expander : Walker<Loop, Source> {
  using Base = Walker<Loop, Source>;
  using Base::args_, Base::memory_, Base::warp_, Base::upper_, Base::lower_;
  using Storage = typename Loop::Storage;

 public:
  using Base::Base;
  static constexpr int kArrivals = kGroupArrivals;

  FMLA_DEVICE void run() {
    this->start();
    if (!this->more()) return;
    int request = this->request_;
    load_segment_queries(request);
    uint32_t present;
    Token token = this->take(memory_.ring.note(0), present);
    stage<kLower>(token, present, true);
    stage<kUpper>(token, present, true);

    while (true) {
      // One tile is in the staging rows, and the next follows it there.
      const bool more = this->more(), new_request = this->request_ != request;
      if (more) token = this->take(memory_.ring.note(lower_.count + 1), present);

      await_staged();
      Trailer trailer = read_trailer();
      this->template wait_for_stage<kLower>();
      expand<kLower>(trailer);
      hand_over<kLower>();
      if constexpr (Storage::kBlockScaled) read_rope(trailer);  // again: too long to keep
      stage<kLower>(token, present, more);

      await_staged();
      this->template wait_for_stage<kUpper>();
      expand<kUpper>(trailer);
      hand_over<kUpper>();
      stage<kUpper>(token, present, more);

      if (!more) return;
      if (new_request) load_segment_queries(++request);
    }
  }

 private:
  static constexpr int kHalfBytes = kHalfChunks * 64;

  // Of this lane's token: its scales over the unit, and half its bfloat16 channels.
  struct Trailer {
    uint32_t factors[std::max(Storage::kScales, 1)];  // float16: the factor, and what it lacks
    uint4 rope[4];
  };

  FMLA_DEVICE void load_segment_queries(int request) {
    const QueryRows<Loop> rows = this->query_rows(request);
    if (lower_.count > 0) rows.prefetch();
    this->template wait_for_stage<kUpper>();
    this->wait_for_query_buffer(request);
    rows.template load<kUpper>(memory_.upper[upper_.stage()]);
    rows.template load<kLower>(memory_.buffers.lower_queries[0]);
    memory_.ring.queries_filled.arrive_after_copies();
    hand_over<kUpper>();
    if constexpr (Storage::kBlockScaled) unit_ = unit_exponent(-127);
  }

  template <Half kHalf>
  FMLA_DEVICE void hand_over() {
    this->template filled<kHalf>().arrive_for_warp();
    this->template cursor<kHalf>().advance();
  }

  FMLA_DEVICE uint32_t staged(int row) const {
    return memory_.staging.address(warp_ * kWarpTokens + row);
  }

  // Requests a half as one group of copies. The trailer comes with the lower half.
  template <Half kHalf>
  FMLA_DEVICE void stage(const Token& token, uint32_t present, bool wanted) const {
    sync_warp();  // every lane has read what is overwritten
    if (wanted && kHalf == kUpper) {
      gather_bytes<Storage, kHalfBytes, Storage::kCodeBytes>(staged(0), token, present);
    } else if (wanted) {
      gather_bytes<Storage, 0, kHalfBytes>(staged(0), token, present);
      if constexpr (Storage::kBlockScaled) {
        gather_bytes<Storage, Storage::kCodeBytes, Storage::kBytes>(staged(0), token, present);
        gather_scales<Storage>(staged(0), token);
      }
    }
    commit_copies();
  }

  // Waits for the older of the two halves in flight.
  static FMLA_DEVICE void await_staged() {
    wait_copies<1>();
    sync_warp();
  }

  FMLA_DEVICE Trailer read_trailer() {
    Trailer trailer{};
    const int previous_unit = unit_;
    if constexpr (Storage::kBlockScaled) read_block_scales(trailer);
    if (threadIdx.x % kGroupThreads == 0) {
      TileNote& note = memory_.ring.note(lower_.count);
      note.unit = power_of_two(unit_);
      note.unit_change = power_of_two(previous_unit - unit_);
    }
    return trailer;
  }

  // Also raises the unit until the whole tile fits float16. Within a segment it never falls, so
  // what has been summed only ever shrinks.
  FMLA_DEVICE void read_block_scales(Trailer& trailer) {
    const uint32_t token = staged(fresh_lane_id() % kWarpTokens);
    float scales[Storage::kScales];
    Storage::read_scales(token, scales);
    read_rope(trailer);
    uint32_t largest_rope = 0;
#pragma unroll
    for (const uint4& piece : trailer.rope) largest_rope = largest_pair(largest_rope, piece);
    int4& exponents = memory_.exponents[lower_.stage()];
    reinterpret_cast<int*>(&exponents)[warp_] =
        max_over_warp(max(exponent_of_codes<Storage>(scales), exponent_above_pair(largest_rope)));
    sync_load_group();
    unit_ = max(unit_, unit_exponent(largest_of(exponents)));
#pragma unroll
    for (int i = 0; i < Storage::kScales; ++i) {
      const float factor = scales[i] * power_of_two(-unit_);
      const float rounded = Float16::unpack(Float16::pack(factor, 0)).x;
      trailer.factors[i] =
          Float16::pack(factor, Storage::kScalesArePowersOfTwo ? factor : factor - rounded);
    }
  }

  // The product is rounded once. A rounded factor would move all 128 channels of a score alike.
  static FMLA_DEVICE uint32_t scaled(uint32_t pair, uint32_t factor) {
    if constexpr (Storage::kScalesArePowersOfTwo) return Float16::product(pair, factor);
    return Float16::product_by_sum(pair, factor);
  }

  // The two lanes of a token take turns, 16 channels at a time.
  FMLA_DEVICE void read_rope(Trailer& trailer) const {
    const uint32_t lane = fresh_lane_id();
    const uint32_t source = staged(lane % kWarpTokens) + Storage::kRopeAt + lane / kWarpTokens * 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) trailer.rope[i] = load_shared(source + i / 2 * 64 + i % 2 * 16);
  }

  template <Half kHalf>
  FMLA_DEVICE void expand(const Trailer& trailer) {
    with_code<Storage>(args_.format, [&]<class Code>(Code) { expand_as<kHalf, Code>(trailer); });
  }

  template <Half kHalf, class Code>
  FMLA_DEVICE void expand_as(const Trailer& trailer) {
    constexpr int kChunks = chunks_of(kHalf, Storage::kCodeChunks);
    const int row = fresh_lane_id() % kWarpTokens, side = fresh_lane_id() / kWarpTokens;
    const uint32_t source = staged(row) + kHalf * kHalfBytes + side * 16;
    const uint32_t first_piece =
        this->template slab<kHalf>().piece(warp_ * kWarpTokens + row, 2 * side);
    const auto target = [&](int chunk, int i) {
      return (first_piece ^ (i / 2 * 4 + i % 2) * 16) + chunk * kAtomBytes;
    };

    if constexpr (kHalf == kUpper && Storage::kBlockScaled) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store_shared(target(kChunks, i), to_float16(trailer.rope[i], power_of_two(-unit_)));
      }
    }
    // Reads run kAhead turns ahead of their use, as far as the registers allow.
    constexpr int kTurns = 2 * kChunks, kAhead = Storage::kBlockScaled ? 2 : 3;
    uint4 codes[kTurns];
#pragma unroll
    for (int turn = -kAhead + 1; turn < kTurns; ++turn) {
      if (const int read = turn + kAhead - 1; read < kTurns)
        codes[read] = load_shared(source + read * 32);
      if (turn < 0) continue;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 c = codes[turn];
        uint4 v = i ? widen_8<Code>(c.z, c.w) : widen_8<Code>(c.x, c.y);
        if constexpr (Storage::kBlockScaled) {
          const uint32_t f =
              trailer.factors[(kHalf * kHalfChunks + turn / 2) / Storage::kScaleChunks];
          v = {scaled(v.x, f), scaled(v.y, f), scaled(v.z, f), scaled(v.w, f)};
        }
        store_shared(target(turn / 2, turn % 2 * 2 + i), v);
      }
    }
  }

  int unit_ = 0;  // the exponent of the unit that expanded numbers count
};

}  // namespace fmla
