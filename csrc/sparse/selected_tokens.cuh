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
  };

  static constexpr bool kMayHaveBoxes = false;
  List lists[2];  // main, extra
  Divisor queries;
  bool lengths_are_equal;

  explicit SelectedTokens(const SparseParams& p)
      : lists{List(p.main), List(p.extra)},
        queries(p.q.queries),
        lengths_are_equal(!p.main.lengths.data && !p.extra.lengths.data) {}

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

  FMLA_DEVICE const int32_t* entry(const Segment& s, uint32_t token) const {
    const bool extra = token >= s.first_list_length;
    return (extra ? s.lists[1] : s.lists[0]) +
           (token - (extra ? s.first_list_length : 0)) * lists[extra].selection.indices.head_stride;
  }

  FMLA_DEVICE Token locate(const Segment& s, int token, int entry, int) const {
    const List& list = lists[entry >= 0 && token >= s.first_list_length];
    const PagedCache& cache = list.selection.cache;
    const bool present = static_cast<uint32_t>(entry) < list.slots;
    const uint32_t slot = present ? entry : 0, page = list.page_size.quotient(slot);
    const uint32_t offset = slot - page * list.page_size.value;
    return Token(present, false,
                 cache.data + page * cache.page_stride_bytes + offset * cache.token_stride_bytes,
                 page, offset, list.page_size.value);
  }
};

void launch_encoded_sparse(const LoopArguments<SelectedTokens>& args, Stream stream);

}  // namespace fmla
