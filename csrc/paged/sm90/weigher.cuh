// One warp's running softmax over a piece: from the scores of a step to its weights.
#pragma once

#include "paged/sm90/products.cuh"

namespace fmla::paged {

template <class Shape, class Products>
class Weigher {
 public:
  static constexpr int kTokens = Products::kTokens;
  using Scores = float[kTokens / 2];
  using Weights = uint4[Products::kSteps];

  FMLA_DEVICE Weigher(const Arguments& arguments, const Memory<Shape>& memory, const Piece& piece,
                      int warp, const QueryRows<Shape>& queries, Sums<Shape>& sums)
      : args_(arguments),
        scoring_(arguments.scoring),
        memory_(memory),
        piece_(piece),
        warp_(warp),
        queries_(queries),
        sums_(sums) {
    sums_.clear(token_scales() ? 0 : 1);
    sums_.value_factor =
        scoring_.value_factor(piece.item.first_head + Seat(args_.work, piece.item, warp).head);
  }

  // Asked before the scores are ready, it takes no time.
  FMLA_DEVICE bool is_plain(int stage) const { return memory_.notes[stage].plain; }

  // The caller counts `added`, this lane's sums of the weights.
  FMLA_DEVICE void run(Scores& s, bool plain, int stage, int tile, int row, Weights& weights,
                       float (&added)[2]) {
    if (token_scales()) scale_tokens(s, memory_.scales[stage].keys + row);
    float factors[] = {queries_.factors[0], queries_.factors[1]};  // that the scores still lack
    if (any_lane(!plain)) {
      adjust(s, factors, stage, token_at(piece_, tile, row), row);
    }

    // Where the softmax is the limit, a maximum is only looked for once weights grow large.
#pragma unroll 1
    for (bool raise = !kMayRetry || any_lane(!may_keep_maxima());; raise = true) {
      if (raise) raise_maxima(s, factors);
      Scores w;
      weigh(s, factors, w, added);
      if (token_scales()) {
        scale_tokens(w, memory_.scales[stage].values + row);
        fit_weights(w);
      }
      pack(w, weights);
      if (raise || !any_lane(!fit(added))) break;
    }
  }

  // A huge weight would also set the units of rows that have token scales.
  FMLA_DEVICE bool may_keep_maxima() const {
    return sums_.softmax[0].max != -kInfinity && sums_.softmax[1].max != -kInfinity &&
           !token_scales();
  }

  // The weights of a plain step under maxima that may be kept. If they do in every lane, the
  // caller counts `added`, and if not it calls `run`.
  FMLA_DEVICE bool try_maxima(const Scores& s, Weights& weights, float (&added)[2]) const {
    Scores w;
    weigh<true>(s, queries_.factors, w, added);
    pack(w, weights);
    return fit(added);
  }

  FMLA_DEVICE void count(const float (&added)[2]) {
    sums_.softmax[0].sum += added[0], sums_.softmax[1].sum += added[1];
  }

 private:
  using Element = typename Shape::Element;
  // A second try needs registers for both the scores and the weights.
  static constexpr bool kMayRetry =
      Products::kByGroup && (Shape::kHoldsTwoSteps || kTokens < Shape::kSharedTokens);
  // Without one, a maximum may lag by so many powers of two, and is seldom raised.
  static constexpr int kSlack = Products::kByGroup && !kMayRetry ? 4 : 0;
  static constexpr int kWords = (kTokens + 31) / 32;  // with a bit for each token
  // Float16 weights reach 2^7, not 1, so that a long tail of small ones does not underflow.
  static constexpr int kHeadroom = std::is_same_v<Element, Float16> ? 7 : 0;

  FMLA_DEVICE bool token_scales() const { return Shape::kTokenScales && scoring_.token_scales; }

  // Calls visit(score, h, on) for this lane's scores, whose token is `on` after its first.
  template <class Visit>
  static FMLA_DEVICE void for_each(Scores& s, Visit visit) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) visit(s[i], i / 2 % 2, Products::token(i / 4, 0, i % 2));
  }

  FMLA_DEVICE void rescale(float first, float second) {
    sums_.scale(0, first), sums_.scale(1, second);
  }

  static FMLA_DEVICE void scale_tokens(Scores& s, const float* scales) {
    scales += Products::token(0, lane_id() % 4, 0);
    for_each(s, [&](float& x, int, int on) { x = rounded_product(x, scales[on]); });
  }

  // The cap, ALiBi and the masks. Masks alone leave the factors for later.
  FMLA_DEVICE void adjust(Scores& s, float (&factors)[2], int stage, int first_token,
                          uint32_t row) {
    const Seat seat(args_.work, piece_.item, warp_);
    const int own_token = Products::token(0, fresh_lane_id() % 4, 0);
    float distances[2];        // from this lane's first token to the row's position
    uint32_t seen[2][kWords];  // from that token on
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int query = args_.work.results.group.quotient(piece_.item.first_row + seat.row(h));
      const Span span = args_.work.batch.seen(piece_.sequence, query, query);
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const int first = first_token + 32 * word;
        const uint32_t present =
            memory_.present[stage][row / 32 + word] >> (kTokens < 32 ? row % 32 : 0);
        seen[h][word] =
            (present & lowest(span.end - first) & ~lowest(span.begin - first)) >> own_token;
      }
      distances[h] = piece_.sequence.position(query) - first_token - own_token;
      if (memory_.notes[stage].impossible) sums_.softmax[h].sum = kNan;
    }
    if (Shape::kOptions && !scoring_.plain()) {
      for_each(s, [&](float& x, int h, int) { x = rounded_product(x, factors[h]); });
      factors[0] = factors[1] = 1;
      if (scoring_.cap > 0) for_each(s, [&](float& x, int, int) { x = scoring_.capped(x); });
      if (scoring_.slopes.data) {
        for_each(s, [&](float& x, int h, int on) {
          x -= queries_.slopes[h] * fabsf(distances[h] - on);
        });
      }
    }
    for_each(
        s, [&](float& x, int h, int on) { x = seen[h][on / 32] >> on % 32 & 1 ? x : -kInfinity; });
  }

  static FMLA_DEVICE uint32_t lowest(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

  // Most steps raise no row's maximum, and then the sums stay as they are.
  FMLA_DEVICE void raise_maxima(Scores& s, const float (&factors)[2]) {
    float top[2] = {-kInfinity, -kInfinity};
    for_each(s, [&](float& x, int h, int) { top[h] = fmaxf(top[h], x); });
    top[0] = top[0] * factors[0] - kHeadroom, top[1] = top[1] * factors[1] - kHeadroom;
    if (!any_lane(top[0] > sums_.softmax[0].max + kSlack || top[1] > sums_.softmax[1].max + kSlack))
      return;
    const bool summed = any_lane(fmaxf(sums_.softmax[0].max, sums_.softmax[1].max) > -kInfinity);
    const float decays[] = {sums_.softmax[0].raise(max_over_row(top[0])),
                            sums_.softmax[1].raise(max_over_row(top[1]))};
    if (token_scales()) {
      sums_.units[0] *= decays[0], sums_.units[1] *= decays[1];
    } else if (summed) {
      rescale(decays[0], decays[1]);
    }
  }

  // The weights under the present maxima, and this lane's sums of them.
  template <bool kHasMaxima = false>
  FMLA_DEVICE void weigh(const Scores& s, const float (&factors)[2], Scores& w,
                         float (&added)[2]) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int h = i / 2 % 2;
      const float max = sums_.softmax[h].max;
      w[i] = fast_exp2(fmaf(s[i], factors[h], !kHasMaxima && max == -kInfinity ? 0 : -max));
      added[h] = i == 2 * h ? w[i] : added[h] + w[i];
    }
  }

  static FMLA_DEVICE void pack(const Scores& w, Weights& weights) {
#pragma unroll
    for (int i = 0; i < Products::kSteps; ++i) weights[i] = pack_8<Element>(w + 8 * i);
  }

  static FMLA_DEVICE bool fit(const float (&added)[2]) {
    return !(fmaxf(added[0], added[1]) > (256 << kHeadroom));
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
      float changes[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float previous = units[h], largest = max_over_row(top[h]);
        if (largest > previous * kLimit) units[h] = fmaxf(largest / kTarget, kLeastUnit);
        changes[h] = units[h] == previous ? 1 : previous * inverse_unit(h);
      }
      rescale(changes[0], changes[1]);
    }
    const float inverses[] = {inverse_unit(0), inverse_unit(1)};
    for_each(w, [&](float& x, int h, int) { x *= inverses[h]; });
  }

  const Arguments& args_;
  const Scoring& scoring_;
  const Memory<Shape>& memory_;
  const Piece& piece_;
  const int warp_;
  const QueryRows<Shape>& queries_;
  Sums<Shape>& sums_;
};

}  // namespace fmla::paged
