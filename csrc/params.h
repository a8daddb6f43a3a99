// The calls of the native backend, as plain structs. flash_mla_rocm/params.py mirrors them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace fmla {

constexpr int kTileTokens = 64;
constexpr int kValueWidth = 512;
constexpr int kPlanColumns = 8;

struct Stream {
  int device;
  void* handle;
};

enum class Dtype { kBfloat16, kFloat16, kE4m3, kE4m3Fnuz };

// How a token is stored (docs/formats.md). kPlain is the queries' own 16-bit type. Only CDNA
// has kernels for the fnuz forms.
enum class Format { kPlain, kE4m3, kE5m2, kInt8, kV32, kV4, kE4m3Fnuz, kV32Fnuz, kV4Fnuz };

// How a batch-invariant call cuts a request into equal pieces. Zeros for any other call.
struct Cutting {
  int shortest, longest;  // in tiles: it is cut no finer than one needs, and as finely as the other
  int wanted;             // pieces, as far as those two allow
  int most;               // pieces, whatever they say
};

// How a batch is cut into parts of equal cost.
struct Sharing {
  int requests;
  int parts;
  int request_cost;     // what starting and finishing a request costs, in tiles
  bool split;           // false: every cut moves to the end of its request
  const int32_t* plan;  // [parts, 8] with any contents, or null
  Cutting cutting;      // with scratch, it overrides the three above
};

// A [batch, query, head, ...] tensor. Strides count elements; channels are contiguous.
template <class T>
struct RowTensor {
  T* data;
  int64_t batch_stride, query_stride, head_stride;
};

// A float32 or int32 vector. A null pointer stands for the default, a stride of 0 for one value.
template <class T>
struct Vector {
  const T* data;
  int64_t stride;
};

// The query rows of a call, and where their results go.
struct Queries {
  Dtype dtype, out_dtype;
  int queries;  // s_q: the most that a request has
  int cache_heads;
  int group;  // query heads per cache head
  float scale;
  RowTensor<const void> nope;  // 512 channels
  RowTensor<const void> rope;  // 64 channels; null where keys are 512 wide
  RowTensor<uint16_t> out;
  RowTensor<float> lse;  // base e, +inf for a row with no keys
};

// What only some calls do to scores.
struct ScoreOptions {
  Vector<float> q_scale, k_scale;  // by request; only with 8-bit caches
  float cap;                       // 0 for none
  Vector<float> sink;              // by head
  float* max_logits;               // laid out like lse; only where requests are not split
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

// A moment in the life of a block. Mark n of block b is at n * blocks + b. Mark 0 is its beginning,
// with its SM and the number of blocks. Each later one is the end of a work item, with the first
// query token of its request and its number of tiles.
struct TimeMark {
  uint64_t nanoseconds;
  int values[2];
};

// Only Hopper's kernels record one. Marks beyond the capacity are dropped.
struct Timeline {
  TimeMark* marks;  // null for none
  int64_t capacity;
};

struct ScheduleParams {
  const int32_t* lengths;
  int requests, parts, request_cost;
  int32_t* plan;        // [parts, 8]
  int32_t* num_splits;  // [requests + 1]
};

// Requests whose queries, and whose pages, lie end to end. Null pointers for a rectangular batch.
struct Ragged {
  const int32_t* query_starts;  // [requests + 1], along the query axis of batch entry 0
  const int32_t* page_starts;   // [requests + 1], along row 0 of the table
  int total_queries;
};

struct MlaDecodeParams {
  Queries q;
  ScoreOptions options;
  Format format;
  PagedCache cache;
  BlockTable table;
  const int32_t* lengths;  // if ragged, of each request's last page
  Ragged ragged;
  bool causal;
  Timeline timeline;
  int block_rows;  // it selects the main loop
  Sharing sharing;
  std::byte* scratch;  // scratch_bytes() of it, or null if no request is split
};

// The slots of one cache that each query token attends to.
struct Selection {
  PagedCache cache;
  RowTensor<const int32_t> indices;  // its third axis is the list
  int topk;
  Vector<int32_t> lengths;  // by batch entry
};

// All but the first are only Hopper's, for blocks of 8 or 16 heads.
enum class SparseKernel {
  kMainLoop,
  kLockstep,  // decode over packed caches; it shares the lists out as if they had no lengths
  kFolded,    // prefill over a 16-bit cache
  kPieces,    // the same, where every piece is a request and has a slot of scratch
};

// Sparse decode; and sparse prefill, as a batch of single queries.
struct SparseParams {
  Queries q;
  ScoreOptions options;
  Format format;
  Selection main, extra;  // without an extra cache, its topk is 0
  Timeline timeline;
  int block_rows;  // the heads that one block takes
  SparseKernel kernel;
  int dealt;  // if not 0, parts take so many requests each until one is left for each of the rest
  Sharing sharing;  // every query token is a request
  std::byte* scratch;
};

// A float32 for each [page, token, head]. Null for none; strides of 0 repeat one value.
struct Scales {
  const float* data;
  int64_t page_stride, token_stride, head_stride;
};

// The keys or the values of a GQA cache, as aligned runs of 16 bytes. A run holds x channels of one
// token, or x tokens of one channel. The stride of the axis that it lies along is from run to run.
struct Pages {
  const std::byte* data;
  int channels;
  bool along_tokens;  // only values, and then x divides the page size
  int64_t page_stride_bytes, head_stride_bytes, token_stride_bytes, channel_stride_bytes;
  Scales scales;  // by token only in an 8-bit cache
};

// A request's pages are its row of `ids`, or with `starts` a stretch of row 0.
struct PageTable {
  BlockTable ids;          // with a null pointer, entry i of `columns` is page i
  const int32_t* starts;   // [requests + 1], or null
  const int32_t* lengths;  // [requests]; null where every page is full
  int pages, page_size;    // of the cache
};

// What happens to a score besides ScoreOptions. Query i has position p = length - queries + i.
struct Positions {
  int left, right;       // keys before p - left or after p + right are hidden; -1 hides none
  Vector<float> slopes;  // by head; key j loses slope * |p - j|
};

// Where the work of each block of a paged call lies. One call fills it for later ones with the same
// `paged_tiling`, mask and requests, which are ragged and checked. Only Hopper uses it, and not
// with a cutting.
struct Memo {
  static constexpr int kBytes = 72 * 1024;

  std::byte* data;  // or null
  bool filled;      // by a call earlier in the stream
};

struct PagedAttentionParams {
  Queries q;             // `nope` has keys.channels channels, and there is no `rope`
  ScoreOptions options;  // one q_scale; no k_scale or max_logits
  Positions positions;
  Format format;
  Pages keys, values;
  PageTable table;
  Ragged ragged;  // without page_starts
  int requests;
  bool base_2;      // of q.lse, which is then -inf for a row with no keys
  Cutting cutting;  // of the keys that a request sees, if it has few rows; needs scratch
  int longest;      // unless 0, the tokens to expect in a request at most; only speed follows it
  int processors;   // SMs or CUs
  Timeline timeline;
  std::byte* scratch;  // paged_scratch_bytes() of it, or null if no request may be split
  Memo memo;
};

// The query rows that one block usually takes, out of `rows` per cache head.
constexpr int block_rows(int rows) { return rows <= 16 ? 16 : rows <= 32 ? 32 : 64; }

// The tiles of a piece of a sparse prefill in blocks of `rows`. More rows make a fold dearer.
constexpr int folded_tiles(int rows) { return rows <= 8 ? 8 : 16; }

// Room for the partial results of a call that splits requests over `parts`.
size_t scratch_bytes(int rows, int cache_heads, int parts);
size_t paged_scratch_bytes(const PagedAttentionParams& params);
constexpr size_t piece_scratch_bytes(size_t rows) {
  return rows * (kValueWidth + 4) * sizeof(float);
}
size_t cutting_scratch_bytes(int rows, int cache_heads, const Sharing& sharing);

// Bytes that are equal for calls that cut up the same requests in the same way.
std::string paged_tiling(const PagedAttentionParams& params);
// Of the graph that a stream is capturing; 0 if there is none.
uint64_t capture_id(Stream stream);

void launch_schedule(const ScheduleParams& params, Stream stream);
void launch_mla_decode(const MlaDecodeParams& params, Stream stream);
void launch_sparse(const SparseParams& params, Stream stream);
void launch_paged(const PagedAttentionParams& params, Stream stream);

}  // namespace fmla
