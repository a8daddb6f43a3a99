// Which query rows a block takes, and where their whole and partial results go.
#pragma once

#include "common/divisor.cuh"

namespace fmla {

template <class T>
FMLA_DEVICE T element_or(const Vector<T>& v, int index, T otherwise) {
  return v.data ? v.data[index * v.stride] : otherwise;
}

// The query tokens of one request, within the [batch, query] axes of the call's tensors.
struct Request {
  int batch, first_query, queries;
};

struct Row {
  uint32_t batch, query, head;
  bool live;  // false for the padding at the end of a block

  template <class T>
  FMLA_DEVICE int64_t offset(const RowTensor<T>& t) const {
    return batch * t.batch_stride + query * t.query_stride + head * t.head_stride;
  }

  template <class T>
  FMLA_DEVICE T* in(const RowTensor<T>& t) const {
    return t.data + offset(t);
  }
};

// A block's place in the grid.
struct Place {
  int part, cache_head, first_row;
};

// Row r of a request and cache head is query r / group and head r % group of that head's group.
// The grid is [part, cache head, block of rows].
struct RowGrid {
  Divisor group, blocks_per_head, blocks_per_part;
  int rows_per_block;

  RowGrid(int rows, int group_size, int cache_heads, int rows_of_block)
      : group(group_size),
        blocks_per_head((rows - 1) / rows_of_block + 1),
        blocks_per_part(blocks_per_head.value * cache_heads),
        rows_per_block(rows_of_block) {}

  RowGrid(int rows, int group_size, int cache_heads)
      : RowGrid(rows, group_size, cache_heads, block_rows(rows)) {}

  FMLA_DEVICE Place place(int block) const {
    const int part = blocks_per_part.quotient(block);
    const int in_part = block - part * blocks_per_part.value;
    const int head = blocks_per_head.quotient(in_part);
    return {part, head, (in_part - head * blocks_per_head.value) * rows_per_block};
  }

  FMLA_DEVICE int query_of(const Place& place, int row) const {
    return group.quotient(place.first_row + row);
  }

  FMLA_DEVICE Row row(const Place& place, const Request& request, int row) const {
    const int query = query_of(place, row);
    const int head = (place.cache_head - query) * group.value + place.first_row + row;
    return Row(request.batch, request.first_query + query, head, query < request.queries);
  }
};

// What a block tells the combine about the request that its part begins with.
struct SplitRecord {
  Request request;
  int first_part, splits;  // 1 split: the request is whole, or the part is empty
  int busy_parts;          // 1 if the first part begins with another request, and merges that
};

// A part holds pieces of at most two split requests, so each block has two slots.
//
// Writing and merging pieces can cost a small batch more than its cache does. For a bfloat16
// output they are therefore float16 numbers times a unit, which is 8 times finer than the
// output. For a float16 output they are float32.
struct Partials {
  static constexpr int kWhole = -1;  // in place of a slot: the result is final
  static constexpr int kRowUnits = 8;

  std::byte* out;        // [slot, row, 512], normalised
  float* units;          // [slot, row, kRowUnits], of float16 pieces
  float* lse;            // [slot, row], base 2, -inf for a row with no keys
  SplitRecord* records;  // [block]; null if the call never splits
  bool units_by_chunk = false;

  static FMLA_DEVICE int slot(int block, bool begins_request) { return 2 * block + begins_request; }

  // One warp holds the channels that share a unit: a chunk of 64, or 16 of each chunk in a half.
  FMLA_DEVICE int unit_of(int channel) const {
    return units_by_chunk ? channel / 64 : channel / 256 * 4 + channel % 64 / 16;
  }

  static size_t bytes(size_t blocks, int rows) {
    return blocks *
           (2 * rows * (kValueWidth + kRowUnits + 1) * sizeof(float) + sizeof(SplitRecord));
  }

  static Partials within(std::byte* scratch, size_t blocks, int rows) {
    if (!scratch) return {};
    const size_t all_rows = 2 * blocks * rows;
    float* const units = reinterpret_cast<float*>(scratch) + all_rows * kValueWidth;
    float* const lse = units + all_rows * kRowUnits;
    return {scratch, units, lse, reinterpret_cast<SplitRecord*>(lse + all_rows)};
  }
};

// The query side of a launch, common to a main loop and its combine.
struct Results {
  Queries q;
  ScoreOptions options;
  RowGrid grid;
  Partials partials;
};

void launch_combine(const Results& results, const Sharing& sharing, Stream stream);

}  // namespace fmla
