// The loader warpgroup for 8-bit and packed caches. Each warp stages its 16 tokens as they are
// stored, and expands them into the ring. As soon as a half has left the staging rows, the same
// half of the next tile is requested into them, so a tile's worth of bytes is always in flight.
#pragma once

#include "common/loop/walker.cuh"

namespace fmla {

template <class Loop, class Source>
class Expander : Walker<Loop, Source> {
  using Base = Walker<Loop, Source>;
  using Base::args_, Base::memory_, Base::warp_, Base::upper_, Base::lower_;
  using Base::kPassRows, Base::kWarpRows;
  using Storage = typename Loop::Storage;

 public:
  using Base::Base;
  static constexpr int kArrivals = kGroupWarps;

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

  // Of this lane's token: the factor on each chunk of codes, and half its bfloat16 channels.
  struct Trailer {
    uint32_t factors[Storage::kCodeChunks];
    uint4 rope[4];
  };

  FMLA_DEVICE void load_segment_queries(int request) {
    if (lower_.count > 0) this->prefetch_queries(request);
    if constexpr (Loop::kQueriesInRing) this->template wait_for_stage<kUpper>();
    this->wait_for_query_buffer(request);
    this->template load_queries<kUpper>(request, memory_.upper_queries(upper_.stage(), 0));
    this->template load_queries<kLower>(request, memory_.buffers.lower_queries[0]);
    memory_.ring.queries_filled.arrive_after_copies();
    if constexpr (Loop::kQueriesInRing) hand_over<kUpper>();
    if constexpr (Storage::kBlockScaled) unit_ = unit_exponent(-127);
  }

  template <Half kHalf>
  FMLA_DEVICE void hand_over() {
    this->template filled<kHalf>().arrive_for_warp();
    this->template cursor<kHalf>().advance();
  }

  FMLA_DEVICE uint32_t staged(int row) const {
    return shared_address(memory_.staging.tokens[warp_ * kWarpRows + row]);
  }

  // Requests a half as one group of copies. The trailer comes with the lower half.
  template <Half kHalf>
  FMLA_DEVICE void stage(const Token& token, uint32_t present, bool wanted) const {
    sync_warp();  // every lane has read what is overwritten
    if (wanted) {
#pragma unroll
      for (int pass = 0; pass < kWarpRows; pass += kPassRows) {
        const int row = pass + fresh_lane_id() / 8;
        const int own = fresh_lane_id() % 8 * 16;
        const std::byte* const source = this->address_from_lane(token, row) + own;
        const bool live = present >> row & 1;
        if constexpr (kHalf == kUpper) {
          copy_bytes<kHalfBytes, Storage::kCodeBytes>(staged(row) + own, source, live);
        } else {
          copy_bytes<0, kHalfBytes>(staged(row) + own, source, live);
          if constexpr (Storage::kBlockScaled) {
            copy_bytes<Storage::kCodeBytes, Storage::kBytes>(staged(row) + own, source, live);
          }
        }
      }
      if constexpr (kHalf == kLower && Storage::kScalesApart) {
        const int64_t beyond = int64_t{token.page_size - token.offset} * Storage::kBytes +
                               int64_t{token.offset} * Storage::kScaleBytes;
        if (fresh_lane_id() < kWarpRows) {
          copy_async_8(staged(fresh_lane_id()) + Storage::kBytes, token.address + beyond, token.present);
        }
      }
    }
    commit_copies();
  }

  // Eight lanes, each from its own offset, copy bytes kBegin to kEnd of a token.
  template <int kBegin, int kEnd>
  static FMLA_DEVICE void copy_bytes(uint32_t target, const std::byte* source, bool live) {
    // Pages of an odd number of 584-byte tokens, if they are not padded.
    const bool unaligned = Storage::kScalesApart && reinterpret_cast<uintptr_t>(source) % 16;
#pragma unroll
    for (int at = kBegin; at < kEnd; at += 128) {
      if (at + 128 > kEnd && at + fresh_lane_id() % 8 * 16 >= kEnd) break;
      if (unaligned) {
        copy_async_8(target + at, source + at, live);
        copy_async_8(target + at + 8, source + at + 8, live);
      } else {
        copy_async(target + at, source + at, live);
      }
    }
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
    const uint32_t token = staged(fresh_lane_id() % kWarpRows);
    float scales[Storage::kCodeChunks], largest_scale = 0;
    Storage::read_scales(token, scales);
#pragma unroll
    for (const float scale : scales) largest_scale = fmaxf(largest_scale, fabsf(scale));
    read_rope(trailer);
    uint32_t largest_rope = 0;
#pragma unroll
    for (const uint4& piece : trailer.rope) largest_rope = largest_pair(largest_rope, piece);
    constexpr int kCodeExponent = 9;  // e4m3 ends at 448
    int4& exponents = memory_.staging.exponents[lower_.stage()];
    reinterpret_cast<int*>(&exponents)[warp_] = max_over_warp(
        max(exponent_above(largest_scale) + kCodeExponent, exponent_above_pair(largest_rope)));
    sync_load_group();
    const int exponent = max(max(exponents.x, exponents.y), max(exponents.z, exponents.w));
    unit_ = max(unit_, unit_exponent(exponent));
#pragma unroll
    for (int chunk = 0; chunk < Storage::kCodeChunks; ++chunk) {
      const float factor = scales[chunk] * power_of_two(-unit_);
      trailer.factors[chunk] = Float16::pack(factor, factor);
    }
  }

  // The two lanes of a token take turns, 16 channels at a time.
  FMLA_DEVICE void read_rope(Trailer& trailer) const {
    const uint32_t lane = fresh_lane_id();
    const uint32_t source = staged(lane % kWarpRows) + Storage::kRopeAt + lane / kWarpRows * 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) trailer.rope[i] = load_shared(source + i / 2 * 64 + i % 2 * 16);
  }

  template <Half kHalf>
  FMLA_DEVICE void expand(const Trailer& trailer) {
    if (Storage::kBlockScaled || args_.format == Format::kE4m3) {
      expand_as<kHalf, E4m3>(trailer);
    } else if (args_.format == Format::kE5m2) {
      expand_as<kHalf, E5m2>(trailer);
    } else {
      expand_as<kHalf, Int8>(trailer);
    }
  }

  template <Half kHalf, class Code>
  FMLA_DEVICE void expand_as(const Trailer& trailer) {
    constexpr int kChunks = chunks_of(kHalf, Storage::kCodeChunks);
    const int row = fresh_lane_id() % kWarpRows, side = fresh_lane_id() / kWarpRows;
    const uint32_t source = staged(row) + kHalf * kHalfBytes + side * 16;
    const uint32_t first_piece = this->template slab<kHalf>().piece(warp_ * kWarpRows + row, 2 * side);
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
    constexpr int kTurns = 2 * kChunks, kAhead = Loop::kLoaderRegisters > 64 ? 4 : 2;
    uint4 codes[kTurns];
#pragma unroll
    for (int turn = -kAhead + 1; turn < kTurns; ++turn) {
      if (const int read = turn + kAhead - 1; read < kTurns) codes[read] = load_shared(source + read * 32);
      if (turn < 0) continue;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 c = codes[turn];
        uint4 v = i ? widen_8<Code>(c.z, c.w) : widen_8<Code>(c.x, c.y);
        if constexpr (Storage::kBlockScaled) {
          const uint32_t f = trailer.factors[kHalf * kHalfChunks + turn / 2];
          v = {Float16::product(v.x, f), Float16::product(v.y, f), Float16::product(v.z, f),
               Float16::product(v.w, f)};
        }
        store_shared(target(turn / 2, turn % 2 * 2 + i), v);
      }
    }
  }

  int unit_ = 0;  // the exponent of the unit that expanded numbers count
};

}  // namespace fmla
