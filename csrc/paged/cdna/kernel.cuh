// Paged attention on CDNA. A block takes one part of the line, and up to two share a CU.
//
// An item has up to 64 rows, 16 for each wave. All four waves bring tokens to LDS, and those that
// have rows multiply them, so one kernel serves any mix of decode and prefill.
#pragma once

#include <algorithm>

#include "common/cdna_loop/attention.cuh"
#include "common/cdna_loop/queries.cuh"
#include "paged/cdna/runs.cuh"
#include "paged/finder.cuh"
#include "paged/scores.cuh"

namespace fmla {

struct PagedArguments {
  Work work;
  Scoring scoring;
  Pages keys, values;
  Format format;
};

// An 8-bit cache is multiplied as float16.
template <class Element, int kNumberBytes, int kKeyChannels, int kValueChannels,
          template <int, int> class ValueRuns>
class PagedLoop {
  using Keys = ChannelRuns<kKeyChannels, kNumberBytes>;
  using Values = ValueRuns<kValueChannels, kNumberBytes>;
  static constexpr bool kEncoded = kNumberBytes == 1;

 public:
  struct Memory {
    typename Keys::Target keys;
    typename Values::Target values;
    Marks marks;
    // Of keys and of values, by token. The padding puts a token's two in different banks.
    Sums scales[2][kStepTokens / 4 + 4];
    int64_t cost_sums[kBlockWaves];
    PartStart start;
    Parked<PagedArguments> arguments;
  };

  // The registers hold two, and so do the 64 KiB of gfx90a and gfx942 for most widths.
  static constexpr int kBlocksPerProcessor = std::min<int>(64 * 1024 / sizeof(Memory), 2);

  FMLA_DEVICE PagedLoop(Memory& memory, const Piece& piece)
      : args_(memory.arguments.get()), batch_(args_.work.batch), memory_(memory), piece_(piece) {}

  FMLA_DEVICE void run() {
    const ItemResults& results = args_.work.results;
    const uint32_t first = uniform(piece_.begin_tile * kStepTokens);
    entries_ = look_up(first);

    const int index = warp_id() * kLines + line_id();
    const Row row = piece_.item.row(results.group, index);
    const float query_unit = queries_.load(results.q.dtype, [&](int product, int bytes) {
      return query_at(results.q.nope, row, product * kInnerTerms, bytes);
    });
    factor_ = args_.scoring.key_factor(head_) * query_unit;
    slope_ = args_.scoring.slope(row);
    position_ = piece_.sequence.position(row.query - piece_.item.request.first_query);
    live_ = row.live;

    take_steps<Flight>(
        first, seen_.end, [&](Flight& flight, uint32_t token) { request_step(flight, token); },
        [&](Flight& flight, uint32_t token) { step(flight, token); });

    if (piece_.sequence.keys < 0) rows_.softmax.sum = kNan;
    const float unit = rows_.settle() * args_.scoring.value_factor(head_) * power_of_two(unit_);
    const RowTarget target(results, piece_, index);
    const bool leads = target.live() && quarter_id() == 0;
    float factor = target.normaliser(rows_.softmax) * unit;
    if (target.has_unit()) {
      factor = target.fit(over_quarters(rows_.output.largest(), fmaxf), factor, leads);
    }
    if (leads) target.store_statistics(rows_.softmax);
    if (!target.live()) return;
    if (target.is_float32()) {
      rows_.output.store(static_cast<float*>(target.channels()), factor);
    } else {
      rows_.output.store(target.dtype(), static_cast<uint16_t*>(target.channels()), factor);
    }
  }

 private:
  struct Flight {
    Keys keys;
    Values values;
    float scale;  // the key's in even lanes, the value's in odd ones
    Mark mark;
    bool has_run;  // of values along tokens
  };

  // What the table has for this thread's token, and for its run of values along tokens.
  struct Entries {
    int of_token, of_run;
  };

  FMLA_DEVICE bool is_seen(int token, int count) const {
    return (token < seen_.end) & (token + count > seen_.begin) & (seen_.begin < seen_.end);
  }

  FMLA_DEVICE int entry_of(int token, int count) const {
    const int32_t* const entry =
        ids_.data + listed_ + page_size_.quotient(token) * ids_.column_stride;
    return load_global<int>(is_seen(token, count) && ids_.data ? entry : spare_);
  }

  // The first of `count` tokens, in a page of -1 if none of them is seen. Its place counts runs.
  FMLA_DEVICE Slot slot_of(int token, uint32_t count, int entry) const {
    const int index = page_size_.quotient(token), page = ids_.data ? entry : listed_ + index;
    return Slot(is_seen(token, count) ? page : -1, (token - index * page_size_.value) / count,
                head_);
  }

  FMLA_DEVICE Entries look_up(uint32_t first) const {
    Entries entries{entry_of(first + token_id(), 1)};
    if constexpr (Values::kAlongTokens) {
      entries.of_run = entry_of(first + Values::first_token(), Values::kTokens);
    }
    return entries;
  }

  // Loads return in order, so the next step's pages go ahead of this step's tokens.
  FMLA_DEVICE void request_step(Flight& flight, uint32_t first) {
    const Slot slot = slot_of(first + token_id(), 1, entries_.of_token);
    Slot run = slot;
    if constexpr (Values::kAlongTokens) {
      run = slot_of(first + Values::first_token(), Values::kTokens, entries_.of_run);
    }
    const bool present = slot.page >= 0 && slot.page < pages_;
    flight.mark = mark_of(present, slot.page >= pages_);
    flight.has_run = run.page >= 0 && run.page < pages_;

    entries_ = look_up(first + kStepTokens);
    keep_order();
    flight.keys.request(RunsAt(args_.keys, slot, present, spare_));
    flight.values.request(RunsAt(args_.values, run, flight.has_run, spare_));
    if constexpr (kEncoded) {
      const float* const scale = slot.in(own_scales());
      flight.scale = load_global<float>(present && own_scales().data ? scale : spare_);
    }
    keep_order();
  }

  FMLA_DEVICE const Scales& own_scales() const {
    return piece_id() % 2 ? args_.scoring.values : args_.scoring.keys;
  }

  template <class Code>
  FMLA_DEVICE void land(const Flight& flight, int first) const {
    flight.keys.template land<Code>(memory_.keys, flight.mark == kPresent);
    if constexpr (Values::kAlongTokens) {
      const int run = first + Values::first_token();
      const Span kept{seen_.begin - run, flight.has_run ? seen_.end - run : 0};
      flight.values.template land<Code>(memory_.values, kept);
    } else {
      flight.values.template land<Code>(memory_.values, flight.mark == kPresent);
    }
  }

  FMLA_DEVICE void step(Flight& flight, uint32_t first) {
    __syncthreads();  // the tiles are free
    if constexpr (kEncoded) {
      with_code<false>(format_, [&]<class Code>(Code) { land<Code>(flight, first); });
      const float scale = flight.mark != kPresent ? 0 : own_scales().data ? flight.scale : 1;
      if (piece_id() < 2) reinterpret_cast<float*>(memory_.scales[piece_id()])[token_id()] = scale;
    } else {
      land<void>(flight, first);
    }
    if (piece_id() == 0) memory_.marks.of_token[token_id()] = flight.mark;
    request_step(flight, first + kFlights * kStepTokens);
    __syncthreads();  // the tiles are in
    if (first >= seen_.end || !any_lane(live_)) return;

    float scores[kLaneTokens];
    score(scores, position_ - static_cast<int>(first) - kLaneTokens * quarter_id());
    if (token_scales_) {
      weigh_scaled_values(scores);
    } else {
      rows_.weigh(scores, 1);
    }
    rows_.output.add(memory_.values, 0, pack_8<Element>(scores));
  }

  FMLA_DEVICE float token_scale(bool of_values, int token) const {
    return load_shared(memory_.scales[of_values][2 * quarter_id() + token / 4])[token % 4];
  }

  // The lane's first token lies so far behind its query.
  FMLA_DEVICE void score(float (&scores)[kLaneTokens], int behind) {
    Scores sums;
#pragma unroll
    for (int i = 0; i < kKeyChannels / kInnerTerms; ++i) {
      sums.add<Element>(memory_.keys, i * kInnerTerms, queries_.pieces[i]);
    }
    for_each(scores, [&](int t, float) { return rounded_product(sums[t], factor_); });
    if (token_scales_) {
      for_each(scores, [&](int t, float x) { return rounded_product(x, token_scale(false, t)); });
    }
    if (cap_ > 0) apply_cap(scores, cap_);
    if (any_lane(slope_ != 0)) {
      for_each(scores, [&](int t, float x) { return x - slope_ * fabsf(behind - t); });
    }
    const uint2 marks = memory_.marks.own();
    const bool sees_all = batch_.sees(behind) && batch_.sees(behind - kLaneTokens + 1);
    if (any_lane(marks.x | marks.y || (live_ && !sees_all))) {
      rows_.mask(scores, marks, [&](int t) { return batch_.sees(behind - t); });
    }
  }

  // A value's scale goes on its weight, as a multiple of a power of two that keeps the product
  // within float16. That unit never falls, so what has been summed only ever shrinks.
  FMLA_DEVICE void weigh_scaled_values(float (&scores)[kLaneTokens]) {
    float largest = 0;
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) largest = fmaxf(largest, fabsf(token_scale(true, t)));
    const int previous = unit_;
    unit_ = max(unit_, min(exponent_above(over_quarters(largest, fmaxf)), 126));
    rows_.weigh(scores, power_of_two(previous - unit_));
    for_each(scores,
             [&](int t, float x) { return x * (token_scale(true, t) * power_of_two(-unit_)); });
  }

  template <class Change>
  static FMLA_DEVICE void for_each(float (&scores)[kLaneTokens], Change change) {
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) scores[t] = change(t, scores[t]);
  }

  const PagedArguments& args_;
  const Batch& batch_;
  Memory& memory_;
  const Piece& piece_;
  // What every step needs, in registers.
  const Span seen_ =
      uniform(Span{piece_.seen.begin, max(min(piece_.seen.end, piece_.end_tile* kStepTokens), 0)});
  const int64_t listed_ = piece_.sequence.listed;
  const int head_ = piece_.item.first_head;
  const BlockTable ids_ = batch_.table.ids;
  const Divisor page_size_ = batch_.page_size;
  const int pages_ = batch_.table.pages;
  const void* const spare_ = args_.work.results.q.nope.data;
  const Format format_ = uniform(args_.format);
  const float cap_ = uniform(args_.scoring.cap);
  const bool token_scales_ = kEncoded && uniform<int>(args_.scoring.token_scales);

  QueryPieces<Element, kKeyChannels / kInnerTerms, kEncoded> queries_;
  Attention<Element, kValueChannels> rows_;
  Entries entries_;
  float factor_, slope_;  // of this lane's row
  int position_;
  bool live_;
  int unit_ = token_scales_ ? -100 : 0;  // the exponent of the unit in which values are summed
};

template <class Loop>
__global__ void __launch_bounds__(kBlockThreads)
    __attribute__((amdgpu_waves_per_eu(Loop::kBlocksPerProcessor, Loop::kBlocksPerProcessor)))
    paged_kernel(const PagedArguments args) {
  __shared__ typename Loop::Memory memory;
  memory.arguments.template fill<kBlockThreads>();
  __syncthreads();
  const Work& work = memory.arguments.get().work;
  PartFinder(work).find<false>(blockIdx.x, memory.start, memory.cost_sums,
                               [&](int request) { return work.batch.sequence(request); });
  __syncthreads();
  if (threadIdx.x == 0) work.record_split(blockIdx.x, memory.start);
  work.walk(
      blockIdx.x, memory.start, [&](const Piece& piece) { Loop(memory, piece).run(); },
      [] { return true; });
}

}  // namespace fmla
