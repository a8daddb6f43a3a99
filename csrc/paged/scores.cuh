// From the product of a query and a key to a score in base 2, and from sums to results.
#pragma once

#include "common/formats.cuh"
#include "common/softmax.cuh"
#include "paged/work.cuh"

namespace fmla {

struct Scoring {
  float scale;             // in base 2
  float cap, inverse_cap;  // likewise; 0 for none
  Vector<float> q_scale, slopes;
  Scales keys, values;
  bool token_scales;  // if so, neither cache's scales are among the factors below

  explicit Scoring(const PagedAttentionParams& p)
      : scale(p.q.scale * kLog2E),
        cap(p.options.cap * kLog2E),
        inverse_cap(cap > 0 ? 1 / cap : 0),
        q_scale(p.options.q_scale),
        slopes(p.positions.slopes),
        keys(p.keys.scales),
        values(p.values.scales),
        token_scales(keys.page_stride || keys.token_stride || values.page_stride ||
                     values.token_stride) {}

  FMLA_DEVICE float key_factor(int cache_head) const {
    return scale * element_or(q_scale, 0, 1.f) * of_head(keys, cache_head);
  }

  FMLA_DEVICE float value_factor(int cache_head) const { return of_head(values, cache_head); }

  // Whether a score is just a product times a factor.
  constexpr bool plain() const { return cap == 0 && !slopes.data; }

  FMLA_DEVICE float capped(float score) const { return cap * fine_tanh(score * inverse_cap); }

  // What a score loses for each token between its key and its query.
  FMLA_DEVICE float slope(const Row& row) const {
    return row.live ? element_or(slopes, row.head, 0.f) * kLog2E : 0;
  }

 private:
  FMLA_DEVICE float of_head(const Scales& s, int head) const {
    return s.data && !token_scales ? s.data[head * s.head_stride] : 1;
  }
};

// Where the result of one row of a piece goes: to the output, or to the piece's slot.
class RowTarget {
 public:
  FMLA_DEVICE RowTarget(const ItemResults& results, const Piece& piece, int index)
      : results_(results),
        row_(piece.item.row(results.group, index)),
        whole_(piece.slot == Partials::kWhole),
        at_(piece.slot * results.slot_rows + index) {}

  FMLA_DEVICE bool live() const { return row_.live; }

  // The factor on the row's weighted sum of values.
  FMLA_DEVICE float normaliser(const RunningSoftmax& softmax) const {
    const bool sinks = whole_ && live();
    return softmax.normaliser(sinks ? element_or(results_.sink, row_.head, -kInfinity)
                                    : -kInfinity);
  }

  FMLA_DEVICE void store_statistics(const RunningSoftmax& softmax) const {
    if (whole_) {
      results_.store_statistics(softmax, row_);
    } else {
      results_.piece_lse[at_] = softmax.log2_sum();
    }
  }

  FMLA_DEVICE bool has_unit() const { return !whole_ && results_.has_float16_pieces(); }
  FMLA_DEVICE bool is_float32() const { return !whole_ && !results_.has_float16_pieces(); }
  FMLA_DEVICE Dtype dtype() const { return whole_ ? results_.q.out_dtype : Dtype::kFloat16; }

  // For a row that has a unit: moves `factor` into that, and returns the one which fits its sums to
  // float16. It stays a power of two short of the limit, so that rounding cannot reach it.
  FMLA_DEVICE float fit(float largest_sum, float factor, bool stores) const {
    const int exponent = unit_exponent(exponent_above(largest_sum) + 1);
    if (stores) results_.piece_units[at_] = factor * power_of_two(exponent);
    return power_of_two(-exponent);
  }

  FMLA_DEVICE void* channels() const {
    if (whole_) return row_.in(results_.q.out);
    return results_.pieces + int64_t{at_} * results_.row_bytes();
  }

 private:
  const ItemResults& results_;
  Row row_;
  bool whole_;
  int at_;
};

}  // namespace fmla
