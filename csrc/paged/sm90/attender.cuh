// One warp's attention over one piece: 16 query rows, with their softmax and sums in registers.
#pragma once

#include "paged/sm90/products.cuh"
#include "paged/sm90/seat.cuh"

namespace fmla::paged {

template <class Shape, class Products>
class Attender {
 public:
  FMLA_DEVICE Attender(const Arguments& arguments, Memory<Shape>& memory, const Piece& piece,
                       int warp)
      : args_(arguments),
        scoring_(arguments.scoring),
        memory_(memory),
        piece_(piece),
        seat_(arguments.work, piece, warp) {}

  FMLA_DEVICE void run(typename Memory<Shape>::Stages::Cursor& stage) {
    load_queries();
    const bool few = !Products::kByGroup && (Shape::kGroupProducts || seat_.few());
    const bool idle = !Products::kByGroup && seat_.first_row() >= piece_.item.rows;
    const int first_row = uniform(few ? seat_.unit() * kTokens : 0);
    const int end_row = few ? first_row + kTokens : Shape::kRows;
    // Bit 0 for the even tiles, and bit 1 for the odd.
    const int turns = uniform(idle ? 0 : seat_.alternates() ? 1 << seat_.group() : 3);
    const int end = uniform(piece_.end_tile);
    for (int tile = uniform(piece_.begin_tile); tile < end; ++tile) {
      memory_.stages.wait_for_contents(stage);
      if (turns >> (tile & 1) & 1) {
        if constexpr (Products::kByGroup) fence_for_async_units();
#pragma unroll 1
        for (int row = first_row; row < end_row; row += kTokens) step(stage.entry(), tile, row);
      }
      memory_.stages.release(stage);
    }
    finish();
  }

 private:
  using Element = typename Shape::Element;
  static constexpr int kTokens = Products::kTokens;
  using Scores = float[kTokens / 2];
  using Bits = std::conditional_t<kTokens <= 32, uint32_t, uint64_t>;  // one for each token
  // Float16 weights reach 2^7, not 1, so that a long tail of small ones does not underflow.
  static constexpr float kHeadroom = std::is_same_v<Element, Float16> ? 7 : 0;

  static FMLA_DEVICE int own_row(int h) { return 8 * h + lane_id() / 4; }

  FMLA_DEVICE bool token_scales() const { return Shape::kEncoded && scoring_.token_scales; }

  // Calls visit(score, h, on) for this lane's scores, whose token is `on` after its first.
  template <class Visit>
  static FMLA_DEVICE void for_each(Scores& s, Visit visit) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      visit(s[i], i / 2 % 2, Products::token(i / 4, 0, i % 2));
    }
  }

  FMLA_DEVICE void load_queries() {
    const ItemResults& results = args_.work.results;
    const float factor = scoring_.key_factor(piece_.item.first_head + seat_.head());
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Row row = piece_.item.row(results.group, seat_.index(own_row(h)));
      const auto* const pairs = static_cast<const uint32_t*>(results.q.nope.data) +
                                row.offset(results.q.nope) / 2 +
                                lane_id() % 4 * (Shape::kEncoded ? 2 : 1);
#pragma unroll
      for (int step = 0; step < Shape::kKeyChannels / 16; ++step) {
        first_pair(step, h) = row.live ? pairs[8 * step] : 0;
        second_pair(step, h) = row.live ? pairs[8 * step + (Shape::kEncoded ? 1 : 4)] : 0;
      }
      slopes_[h] = scoring_.slope(row);
      factors_[h] = factor;
      units_[h] = token_scales() ? 0 : 1;
    }
    if (Shape::kEncoded && results.q.dtype == Dtype::kBfloat16) {
#pragma unroll
      for (int h = 0; h < 2; ++h) factors_[h] *= narrow_query(h);
    }
  }

  FMLA_DEVICE uint32_t& first_pair(int step, int h) { return h ? q_[step].y : q_[step].x; }
  FMLA_DEVICE uint32_t& second_pair(int step, int h) { return h ? q_[step].w : q_[step].z; }

  // Turns a bfloat16 row into float16 numbers below 2^15, and returns the power of two they count.
  FMLA_DEVICE float narrow_query(int h) {
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
      for (int step = 0; step < Shape::kKeyChannels / 16; ++step) {
        visit(first_pair(step, h)), visit(second_pair(step, h));
      }
    };
    uint32_t largest = 0;
    for_each_pair([&](uint32_t pair) { largest = Bfloat16::larger(largest, pair); });
    const float2 both = Bfloat16::unpack(largest);
    const float top = Seat::max_over_row(fmaxf(fabsf(both.x), fabsf(both.y)));
    const int unit = max(__float_as_int(top) >> 23, 15) - 14;  // its biased exponent
    const float inverse = __int_as_float((254 - unit) << 23);
    for_each_pair([&](uint32_t& pair) {
      const float2 x = Bfloat16::unpack(pair);
      pair = Float16::pack(x.x * inverse, x.y * inverse);
    });
    return __int_as_float(unit << 23);
  }

  FMLA_DEVICE void step(int stage, int tile, int row) {
    const uint32_t keys = shared_address(&memory_.tiles[stage]);
    const bool plain = memory_.notes[stage].plain;
    Scores s;
    Products::score(s, q_, keys, row);
    for_each(s, [&](float& x, int h, int) { x = rounded_product(x, factors_[h]); });
    if (token_scales()) scale_tokens(s, memory_.scales[stage].keys + row);
    if (any_lane(!plain)) adjust(s, memory_.notes[stage], token_at<Shape>(piece_, tile, row), row);

    raise_maxima(s);
    for_each(s, [&](float& x, int h, int) { x = softmax_[h].admit(x); });
    if (token_scales()) {
      scale_tokens(s, memory_.scales[stage].values + row);
      fit_weights(s);
    }
    uint4 weights[Products::kSteps];
#pragma unroll
    for (int i = 0; i < Products::kSteps; ++i) weights[i] = pack_8<Element>(s + 8 * i);
    Products::add(o_, weights, args_.values, keys + Shape::kKeyBytes, row);
  }

  static FMLA_DEVICE void scale_tokens(Scores& s, const float* scales) {
    scales += Products::token(0, lane_id() % 4, 0);
    for_each(s, [&](float& x, int, int on) { x = rounded_product(x, scales[on]); });
  }

  // The cap, ALiBi and the masks.
  FMLA_DEVICE void adjust(Scores& s, const TileNote& note, int first_token, uint32_t row) {
    if (scoring_.cap > 0) for_each(s, [&](float& x, int, int) { x = scoring_.capped(x); });
    Bits present = note.present[row / 32] >> row % 32;
    if constexpr (kTokens > 32) present |= Bits{note.present[row / 32 + 1]} << 32;
    const Batch& batch = args_.work.batch;
    const int own_token = Products::token(0, fresh_lane_id() % 4, 0);
    float distances[2];  // from this lane's first token to the row's position
    Bits seen[2];        // from that token on
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int in_request = piece_.item.first_row + seat_.first_row() + own_row(h);
      const int query = args_.work.results.group.quotient(in_request);
      const Span span = batch.seen(piece_.sequence, query, query);
      seen[h] = (present & lowest(span.end - first_token) & ~lowest(span.begin - first_token)) >>
                own_token;
      distances[h] = piece_.sequence.position(query) - first_token - own_token;
      if (note.impossible) softmax_[h].sum = kNan;
    }
    if (scoring_.slopes.data) {
      for_each(s, [&](float& x, int h, int on) { x -= slopes_[h] * fabsf(distances[h] - on); });
    }
    for_each(s, [&](float& x, int h, int on) { x = seen[h] >> on & 1 ? x : -kInfinity; });
  }

  static FMLA_DEVICE Bits lowest(int count) {
    return count >= kTokens ? ~Bits{0} : (Bits{1} << max(count, 0)) - 1;
  }

  // Most steps raise no row's maximum, and then the sums stay as they are.
  FMLA_DEVICE void raise_maxima(Scores& s) {
    float top[2] = {-kInfinity, -kInfinity};
    for_each(s, [&](float& x, int h, int) { top[h] = fmaxf(top[h], x); });
    if constexpr (kHeadroom > 0) top[0] -= kHeadroom, top[1] -= kHeadroom;
    if (!any_lane(top[0] > softmax_[0].max || top[1] > softmax_[1].max)) return;
    const float decays[] = {softmax_[0].raise(Seat::max_over_row(top[0])),
                            softmax_[1].raise(Seat::max_over_row(top[1]))};
    if (token_scales()) {
      units_[0] *= decays[0], units_[1] *= decays[1];
    } else {
      scale_sums(decays);
    }
  }

  // Weights times their tokens' scales may have any size, so each row counts them in a unit that
  // keeps the largest so far near the top of float16's range.
  FMLA_DEVICE void fit_weights(Scores& s) {
    constexpr float kLimit = 0x1p15f, kTarget = 0x1p12f, kLeastUnit = 0x1p-120f;
    const auto inverse_unit = [&](int h) { return fast_reciprocal(fmaxf(units_[h], kLeastUnit)); };
    float top[2] = {};
    for_each(s, [&](float& x, int h, int) { top[h] = fmaxf(top[h], fabsf(x)); });
    if (any_lane(top[0] > units_[0] * kLimit || top[1] > units_[1] * kLimit)) {
      float changes[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float previous = units_[h], largest = Seat::max_over_row(top[h]);
        if (largest > previous * kLimit) units_[h] = fmaxf(largest / kTarget, kLeastUnit);
        changes[h] = units_[h] == previous ? 1 : previous * inverse_unit(h);
      }
      scale_sums(changes);
    }
    const float inverses[] = {inverse_unit(0), inverse_unit(1)};
    for_each(s, [&](float& x, int h, int) { x *= inverses[h]; });
  }

  FMLA_DEVICE void scale_sums(const float (&factors)[2]) {
#pragma unroll
    for (auto& sums : o_) {
#pragma unroll
      for (int i = 0; i < kPassChannels / 2; ++i) sums[i] *= factors[i / 2 % 2];
    }
  }

  FMLA_DEVICE void finish() {
    const float scale = scoring_.value_factor(piece_.item.first_head + seat_.head());
    float factors[] = {units_[0] * scale, units_[1] * scale};
    seat_.normalise(memory_.exchange, softmax_, factors);
    scale_sums(factors);
    const int t = lane_id() % 4;
#pragma unroll
    for (int pass = 0; pass < Shape::kValueChannels / kPassChannels; ++pass) {
      const float* const o = o_[pass];
#pragma unroll
      for (int i = 0; i < kPassChannels / 2; i += 2) {
        const int j = i / 4, h = i / 2 % 2;
        if constexpr (Products::kChannelsInFours) {
          const int even = j / 2 * 8 + 2 * h + j % 2;
          seat_.post(memory_.exchange, own_row(h), j / 2 * 16 + 4 * t + j % 2 * 2,
                     {o[even], o[even + 4]});
        } else {
          seat_.post(memory_.exchange, own_row(h), 8 * j + 2 * t, {o[i], o[i + 1]});
        }
      }
      seat_.write(memory_.exchange, pass * kPassChannels);
    }
  }

  const Arguments& args_;
  const Scoring& scoring_;
  Memory<Shape>& memory_;
  const Piece& piece_;
  const Seat seat_;
  QueryRegisters<Shape> q_;
  OutputRegisters<Shape> o_ = {};
  RunningSoftmax softmax_[2];  // each lane sums its own tokens
  float factors_[2];           // from products to scores
  float slopes_[2];
  float units_[2];  // of the sums
};

}  // namespace fmla::paged
