// One warp's attention over the tiles of one piece.
#pragma once

#include "paged/sm90/products.cuh"

namespace fmla::paged {

template <class Shape, class Products>
class Attender {
 public:
  FMLA_DEVICE Attender(const Arguments& arguments, Memory<Shape>& memory, const Piece& piece,
                       int warp, QueryRows<Shape>& queries, Sums<Shape>& sums,
                       const Products& products)
      : args_(arguments),
        scoring_(arguments.scoring),
        memory_(memory),
        piece_(piece),
        warp_(warp),
        queries_(queries),
        sums_(sums),
        products_(products),
        ordered_(!any_lane(!(queries.factors[0] > 0 && queries.factors[1] > 0))) {}

  FMLA_DEVICE void run(typename Memory<Shape>::Stages::Cursor& stage) {
    sums_.clear(token_scales() ? 0 : 1);
    const Seat seat(args_.work, piece_.item, warp_);
    const bool few = !Products::kByGroup && (Shape::kGroupProducts || seat.few);
    const bool idle = !Products::kByGroup && seat.first_row >= piece_.item.rows;
    const bool halves = Shape::kTileSteps > 1 && !few && piece_.item.rows <= seat.group_rows();
    const int rows = few ? kTokens : halves ? Shape::kRows / 2 : Shape::kRows;
    const int first_row = uniform(few ? (seat.head << piece_.token_bits) +
                                            (warp_ % kGroupWarps >> piece_.item.head_bits) * kTokens
                                  : halves ? warp_ / kGroupWarps * rows
                                           : 0);
    const int end_row = few || halves ? first_row + rows : Shape::kRows;
    // Bit 0 for the even tiles, and bit 1 for the odd.
    const int turns = uniform(idle ? 0 : seat.alternates && !halves ? 1 << warp_ / kGroupWarps : 3);
    const int end = uniform(piece_.end_tile);
    for (int tile = uniform(piece_.begin_tile); tile < end; ++tile) {
      memory_.stages.wait_for_contents(stage);
      if (turns >> (tile & 1) & 1) {
        if (Products::kByGroup && !Shape::kEncoded &&
            any_lane(!memory_.notes[stage.entry()].boxed)) {
          fence_for_async_units();
        }
#pragma unroll 1
        for (int row = first_row; row < end_row; row += kTokens) {
          step(stage.entry(), tile, row);
          if constexpr (Products::kByGroup && Shape::kTileSteps > 1) {
            if (tile + 1 == end && any_lane(is_last_step<Shape>(piece_, tile, row))) break;
          }
        }
      }
      memory_.stages.release(stage);
    }
  }

 private:
  using Element = typename Shape::Element;
  static constexpr int kTokens = Products::kTokens;
  using Scores = float[kTokens / 2];
  using Weights = uint4[Products::kSteps];
  using Bits = std::conditional_t<kTokens <= 32, uint32_t, uint64_t>;  // one for each token
  // Float16 weights reach 2^7, not 1, so that a long tail of small ones does not underflow.
  static constexpr int kHeadroom = std::is_same_v<Element, Float16> ? 7 : 0;

  FMLA_DEVICE bool token_scales() const { return Shape::kEncoded && scoring_.token_scales; }

  // Calls visit(score, h, on) for this lane's scores, whose token is `on` after its first.
  template <class Visit>
  static FMLA_DEVICE void for_each(Scores& s, Visit visit) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) visit(s[i], i / 2 % 2, Products::token(i / 4, 0, i % 2));
  }

  FMLA_DEVICE void step(int stage, int tile, int row) {
    const uint32_t keys = shared_address(&memory_.tiles[stage]);
    const bool plain = memory_.notes[stage].plain && ordered_;
    Scores s;
    products_.score(s, keys, row);
    if (token_scales()) scale_tokens(s, memory_.scales[stage].keys + row);
    float factors[] = {queries_.factors[0], queries_.factors[1]};  // that the scores still lack
    if (any_lane(!plain)) {
      for_each(s, [&](float& x, int h, int) { x = rounded_product(x, factors[h]); });
      factors[0] = factors[1] = 1;
      adjust(s, stage, token_at(piece_, tile, row), row);
    }

    Weights weights;
    float added[2];
    const auto weigh = [&] { this->weigh(s, factors, stage, row, weights, added); };
    if constexpr (Products::kByGroup) {
      // Here the softmax is the limit, so a maximum is only looked for once weights grow large.
      constexpr float kLargest = 256 << kHeadroom;
      // A huge weight would also set the units of rows that have token scales.
      const bool unset = sums_.softmax[0].max == -kInfinity || sums_.softmax[1].max == -kInfinity;
#pragma unroll 1
      for (bool raise = any_lane(unset || token_scales());; raise = true) {
        if (raise) raise_maxima(s, factors);
        weigh();
        if (raise || !any_lane(added[0] > kLargest || added[1] > kLargest)) break;
      }
    } else {
      raise_maxima(s, factors), weigh();
    }
    sums_.softmax[0].sum += added[0], sums_.softmax[1].sum += added[1];
    products_.add(sums_, weights, args_.values, keys + Shape::kKeyBytes, row);
  }

  static FMLA_DEVICE void scale_tokens(Scores& s, const float* scales) {
    scales += Products::token(0, lane_id() % 4, 0);
    for_each(s, [&](float& x, int, int on) { x = rounded_product(x, scales[on]); });
  }

  // The cap, ALiBi and the masks.
  FMLA_DEVICE void adjust(Scores& s, int stage, int first_token, uint32_t row) {
    if (scoring_.cap > 0) for_each(s, [&](float& x, int, int) { x = scoring_.capped(x); });
    Bits present = memory_.present[stage][row / 32] >> row % 32;
    if constexpr (kTokens > 32) present |= Bits{memory_.present[stage][row / 32 + 1]} << 32;
    const Seat seat(args_.work, piece_.item, warp_);
    const int own_token = Products::token(0, fresh_lane_id() % 4, 0);
    float distances[2];  // from this lane's first token to the row's position
    Bits seen[2];        // from that token on
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int query = args_.work.results.group.quotient(piece_.item.first_row + seat.row(h));
      const Span span = args_.work.batch.seen(piece_.sequence, query, query);
      const Bits within = lowest(span.end - first_token) & ~lowest(span.begin - first_token);
      seen[h] = (present & within) >> own_token;
      distances[h] = piece_.sequence.position(query) - first_token - own_token;
      if (memory_.notes[stage].impossible) sums_.softmax[h].sum = kNan;
    }
    if (scoring_.slopes.data) {
      for_each(
          s, [&](float& x, int h, int on) { x -= queries_.slopes[h] * fabsf(distances[h] - on); });
    }
    for_each(s, [&](float& x, int h, int on) { x = seen[h] >> on & 1 ? x : -kInfinity; });
  }

  static FMLA_DEVICE Bits lowest(int count) {
    return count >= kTokens ? ~Bits{0} : (Bits{1} << max(count, 0)) - 1;
  }

  // Most steps raise no row's maximum, and then the sums stay as they are.
  FMLA_DEVICE void raise_maxima(Scores& s, const float (&factors)[2]) {
    float top[2] = {-kInfinity, -kInfinity};
    for_each(s, [&](float& x, int h, int) { top[h] = fmaxf(top[h], x); });
    top[0] = top[0] * factors[0] - kHeadroom, top[1] = top[1] * factors[1] - kHeadroom;
    if (!any_lane(top[0] > sums_.softmax[0].max || top[1] > sums_.softmax[1].max)) return;
    const float decays[] = {sums_.softmax[0].raise(max_over_row(top[0])),
                            sums_.softmax[1].raise(max_over_row(top[1]))};
    if (token_scales()) {
      sums_.units[0] *= decays[0], sums_.units[1] *= decays[1];
    } else {
      sums_.scale(0, decays[0]), sums_.scale(1, decays[1]);
    }
  }

  // The weights under the present maxima, and this lane's sums of them.
  FMLA_DEVICE void weigh(const Scores& s, const float (&factors)[2], int stage, int row,
                         Weights& weights, float (&added)[2]) {
    Scores w;
    added[0] = added[1] = 0;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int h = i / 2 % 2;
      const float max = sums_.softmax[h].max;
      added[h] += w[i] = fast_exp2(fmaf(s[i], factors[h], max == -kInfinity ? 0 : -max));
    }
    if (token_scales()) {
      scale_tokens(w, memory_.scales[stage].values + row);
      fit_weights(w);
    }
#pragma unroll
    for (int i = 0; i < Products::kSteps; ++i) weights[i] = pack_8<Element>(w + 8 * i);
  }

  // Weights times their tokens' scales may have any size, so each row counts them in a unit that
  // keeps the largest so far near the top of float16's range.
  FMLA_DEVICE void fit_weights(Scores& w) {
    constexpr float kLimit = 0x1p15f, kTarget = 0x1p12f, kLeastUnit = 0x1p-120f;
    float (&units)[2] = sums_.units;
    const auto inverse_unit = [&](int h) { return fast_reciprocal(fmaxf(units[h], kLeastUnit)); };
    float top[2] = {};
    for_each(w, [&](float& x, int h, int) { top[h] = fmaxf(top[h], fabsf(x)); });
    if (any_lane(top[0] > units[0] * kLimit || top[1] > units[1] * kLimit)) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float previous = units[h], largest = max_over_row(top[h]);
        if (largest > previous * kLimit) units[h] = fmaxf(largest / kTarget, kLeastUnit);
        sums_.scale(h, units[h] == previous ? 1 : previous * inverse_unit(h));
      }
    }
    const float inverses[] = {inverse_unit(0), inverse_unit(1)};
    for_each(w, [&](float& x, int h, int) { x *= inverses[h]; });
  }

  const Arguments& args_;
  const Scoring& scoring_;
  Memory<Shape>& memory_;
  const Piece& piece_;
  const int warp_;
  const QueryRows<Shape>& queries_;
  Sums<Shape>& sums_;
  Products products_;
  const bool ordered_;  // a larger product is a larger score
};

}  // namespace fmla::paged
