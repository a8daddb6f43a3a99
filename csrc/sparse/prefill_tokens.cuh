// The Source of sparse prefill with few heads. A list is attended to in pieces of one length, which
// are then folded. A request is a whole query, or else one piece, and the bits are the same.
#pragma once

#include "common/fold.cuh"
#include "sparse/selected_tokens.cuh"

namespace fmla {

struct PrefillTokens {
  static constexpr bool kMayHaveBoxes = false, kMayGuess = false;
  static constexpr bool kMayBeEven = true, kFolds = true;
  static constexpr bool may_prefill(int) { return true; }
  SelectedTokens::List list;
  bool by_pieces;
  int window;                           // the entries of a request
  Divisor requests;                     // of a query
  RowStatistics* statistics = nullptr;  // [request, row], of pieces. Their float32 sums come first

  explicit PrefillTokens(const SparseParams& p)
      : list(p.main),
        by_pieces(p.kernel == SparseKernel::kPieces),
        window(by_pieces ? folded_tiles(p.block_rows) * kTileTokens : p.main.topk),
        requests(by_pieces ? (p.main.topk - 1) / window + 1 : 1) {
    if (!by_pieces) return;
    const size_t sums = size_t{kValueWidth} * p.sharing.requests * p.block_rows;
    statistics = reinterpret_cast<RowStatistics*>(p.scratch + sums * sizeof(float));
  }

  // A last piece may be shorter, which only makes shares a little uneven.
  int64_t common_length() const { return list.selection.lengths.data ? -1 : window; }

  FMLA_DEVICE Request request(int index) const { return {requests.quotient(index), 0, 1}; }

  FMLA_DEVICE int length(int index) const {
    return min(max(list.length(request(index)) - first_entry(index), 0), window);
  }

  FMLA_DEVICE Segment segment(int index) const {
    const int tokens = length(index);
    return {.destination = {request(index)},
            .length = tokens,
            .visible = tokens,
            .lists = {list.entry(list.row(request(index)), first_entry(index))}};
  }

  FMLA_DEVICE int slot(int index) const { return by_pieces ? index : Partials::kWhole; }

  FMLA_DEVICE const int32_t* entry(const Segment& s, uint32_t token) const {
    return list.entry(s.lists[0], token);
  }

  FMLA_DEVICE Token locate(const Segment&, int, int entry, int) const { return list.locate(entry); }

 private:
  FMLA_DEVICE int first_entry(int index) const {
    return (index - requests.quotient(index) * requests.value) * window;
  }
};

}  // namespace fmla
