// The Source of sparse attention. Every query token is a request, whose tokens are the slots that
// it lists in the main cache and then those in the extra one.
#pragma once

#include <algorithm>
#include <climits>

#include "common/source.cuh"

namespace fmla {

struct SelectedTokens {
  struct List {
    Selection selection;
    Divisor page_size;
    uint32_t slots;

    explicit List(const Selection& s)
        : selection(s),
          page_size(std::max(s.cache.page_size, 1)),
          slots(std::min<int64_t>(int64_t{s.cache.pages} * s.cache.page_size, INT_MAX)) {}

    FMLA_DEVICE int length(const Request& request) const {
      return min(max(element_or(selection.lengths, request.batch, INT_MAX), 0), selection.topk);
    }

    FMLA_DEVICE const int32_t* row(const Request& request) const {
      return Row(request.batch, request.first_query).in(selection.indices);
    }

    FMLA_DEVICE const int32_t* entry(const int32_t* row, uint32_t index) const {
      return row + index * selection.indices.head_stride;
    }

    FMLA_DEVICE Token locate(int entry) const {
      const PagedCache& cache = selection.cache;
      const bool present = static_cast<uint32_t>(entry) < slots;
      const uint32_t slot = present ? entry : 0, page = page_size.quotient(slot);
      const uint32_t offset = slot - page * page_size.value;
      return Token(present, false,
                   cache.data + page * cache.page_stride_bytes + offset * cache.token_stride_bytes,
                   page, offset, page_size.value);
    }
  };

  static constexpr bool kMayHaveBoxes = false, kMayGuess = false;
  static constexpr bool kMayBeEven = true, kFolds = false;
  // A prefill of fewer rows has PrefillTokens.
  static constexpr bool may_prefill(int rows) { return rows == 64; }
  List lists[2];  // main, extra
  Divisor queries;

  explicit SelectedTokens(const SparseParams& p)
      : lists{List(p.main), List(p.extra)}, queries(p.q.queries) {}

  // The length of every request, or -1 if they may differ.
  int64_t common_length() const {
    const Selection &main = lists[0].selection, &extra = lists[1].selection;
    return main.lengths.data || extra.lengths.data ? -1 : int64_t{main.topk} + extra.topk;
  }

  FMLA_DEVICE Request request(int index) const {
    const int batch = queries.quotient(index);
    return {batch, index - batch * queries.value, 1};
  }

  FMLA_DEVICE int length(int index) const {
    return lists[0].length(request(index)) + lists[1].length(request(index));
  }

  FMLA_DEVICE Segment segment(int index) const {
    const Request r = request(index);
    const int in_main = lists[0].length(r), total = in_main + lists[1].length(r);
    return {.destination = {r},
            .length = total,
            .visible = total,
            .first_list_length = in_main,
            .lists = {lists[0].row(r), lists[1].row(r)}};
  }

  // Each list has a branch of its own, in which its fields are operands and need no loads.
  FMLA_DEVICE const int32_t* entry(const Segment& s, uint32_t token) const {
    if (token < s.first_list_length) return lists[0].entry(s.lists[0], token);
    return lists[1].entry(s.lists[1], token - s.first_list_length);
  }

  FMLA_DEVICE Token locate(const Segment& s, int token, int entry, int) const {
    if (entry < 0 || token < s.first_list_length) return lists[0].locate(entry);
    return lists[1].locate(entry);
  }
};

void launch_encoded_sparse(const LoopArguments<SelectedTokens>& args, Stream stream);
void launch_narrow_prefill(const SparseParams& params, Stream stream);
void launch_lockstep(LoopArguments<SelectedTokens> args, Stream stream);

}  // namespace fmla
