// The query rows of an item of paged attention, and where their whole and partial results go.
#pragma once

#include "common/softmax.cuh"

namespace fmla {

// The same rows of some neighbouring cache heads of one request. Rows count as in RowGrid.
struct Item {
  Request request;
  int first_head, head_bits;  // it has 2^head_bits cache heads
  int first_row, rows;        // of each

  // The item's own index for a row, in which its heads alternate.
  FMLA_DEVICE int index(int head, int row) const { return (row << head_bits) + head; }
  FMLA_DEVICE int indices() const { return rows << head_bits; }

  FMLA_DEVICE Row row(const Divisor& group, int index) const {
    const int row = first_row + (index >> head_bits), query = group.quotient(row);
    const int cache_head = first_head + (index & ((1 << head_bits) - 1));
    return {static_cast<uint32_t>(request.batch),
            static_cast<uint32_t>(request.first_query + query),
            static_cast<uint32_t>((cache_head - query) * group.value + row), index < indices()};
  }
};

// What a part tells the combine about the item that it begins in the middle of.
struct ItemRecord {
  Item item;
  int first_part, splits;  // 1 split: the part begins with a whole item, or is empty
};

// The query side of a launch, common to a main loop and its combine. Each part is one block, with
// the two slots of Partials::slot. Pieces are stored as those of Partials are.
//
// With a cutting, each cache head of each request has a record and `cutting.most` slots instead,
// and a record's `first_part` is its first slot.
struct ItemResults {
  static constexpr int kMostCutRows = 64;  // a request with more is a prefill, and stays whole

  Queries q;
  Vector<float> sink;
  bool base_2;
  Divisor group;
  Divisor row_vectors;  // of 8 channels, in a value
  Cutting cutting;
  int parts, record_count;
  int slot_rows;                  // the most indices of an item
  std::byte* pieces = nullptr;    // [slot, index, channel], normalised without the sink
  float* piece_lse = nullptr;     // [slot, index], base 2, -inf for a row with no keys
  float* piece_units = nullptr;   // [slot, index], of float16 pieces
  ItemRecord* records = nullptr;  // [part]; null if the call never splits

  ItemResults(const PagedAttentionParams& p, int part_count, int most_indices)
      : q(p.q),
        sink(p.options.sink),
        base_2(p.base_2),
        group(p.q.group),
        row_vectors(p.values.channels / 8),
        cutting(p.cutting),
        parts(part_count),
        record_count(cutting.most ? p.requests * q.cache_heads : parts),
        slot_rows(cutting.most && most_indices > kMostCutRows ? kMostCutRows : most_indices) {
    if (!p.scratch) return;
    pieces = p.scratch;
    piece_lse = reinterpret_cast<float*>(pieces + all_rows() * row_bytes());
    piece_units = piece_lse + all_rows();
    records = reinterpret_cast<ItemRecord*>(piece_units + all_rows());
  }

  constexpr bool has_float16_pieces() const { return q.out_dtype == Dtype::kBfloat16; }
  constexpr int row_bytes() const { return row_vectors.value * (has_float16_pieces() ? 16 : 32); }

  FMLA_DEVICE void store_statistics(const RunningSoftmax& softmax, const Row& row) const {
    if (!base_2) return softmax.store_statistics(q, row);
    *row.in(q.lse) = softmax.log2_sum();
  }

  size_t scratch_bytes() const {
    return all_rows() * (row_bytes() + 2 * sizeof(float)) + record_count * sizeof(ItemRecord);
  }

 private:
  size_t all_rows() const {
    return size_t{1} * (cutting.most ? cutting.most : 2) * record_count * slot_rows;
  }
};

// If the main loop is `busy`, it leaves no processor free for the combine's blocks to start on.
void launch_combine(const ItemResults& results, bool busy, Stream stream);

}  // namespace fmla
