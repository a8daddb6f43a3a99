// The calls of the native backend, as plain structs. flash_mla_rocm/params.py mirrors them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fmla {

constexpr int kTileTokens = 64;
constexpr int kValueWidth = 512;
constexpr int kRopeWidth = 64;
constexpr int kPlanColumns = 8;

struct Stream {
  int device;
  void* handle;
};

enum class Dtype { kBfloat16, kFloat16 };

// How a batch is cut into parts of equal cost.
struct Sharing {
  int requests;
  int parts;
  int request_cost;     // what starting and finishing a request costs, in tiles
  bool split;           // false: every cut moves to the end of its request
  const int32_t* plan;  // [parts, 8] with any contents, or null
};

// A [batch, query, head, ...] tensor. Strides count elements; channels are contiguous.
template <class T>
struct RowTensor {
  T* data;
  int64_t batch_stride, query_stride, head_stride;
};

// The query rows of a call, and where their results go.
struct Queries {
  Dtype dtype;
  int queries;  // s_q
  int cache_heads;
  int group;  // query heads per cache head
  float scale;
  RowTensor<const uint16_t> nope;  // 512 channels
  RowTensor<const uint16_t> rope;  // 64 channels; null where keys are 512 wide
  RowTensor<uint16_t> out;
  RowTensor<float> lse;  // base e, +inf for a row with no keys
};

struct PagedCache {
  const std::byte* data;
  int pages, page_size;
  int64_t page_stride_bytes, token_stride_bytes, head_stride_bytes;
};

struct BlockTable {
  const int32_t* data;
  int columns;
  int64_t row_stride, column_stride;
};

struct ScheduleParams {
  const int32_t* lengths;
  int requests, parts, request_cost;
  int32_t* plan;        // [parts, 8]
  int32_t* num_splits;  // [requests + 1]
};

struct MlaDecodeParams {
  Queries q;
  PagedCache cache;
  BlockTable table;
  const int32_t* lengths;
  bool causal;
  Sharing sharing;
  std::byte* scratch;  // scratch_bytes() of it
};

// The query rows that one block takes, out of `rows` per cache head. It selects the main loop.
constexpr int block_rows(int rows) { return rows <= 16 ? 16 : rows <= 32 ? 32 : 64; }

// Room for the partial results of a call that splits requests over `parts`.
size_t scratch_bytes(int rows, int cache_heads, int parts);

void launch_schedule(const ScheduleParams& params, Stream stream);
void launch_mla_decode(const MlaDecodeParams& params, Stream stream);

extern int g_tune;

}  // namespace fmla
