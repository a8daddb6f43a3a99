// Chooses how a paged-attention call is shared out, and its kernel.
#include <numeric>

#include "paged/sm90/dealing.cuh"
#include "paged/sm90/kernel.cuh"

namespace fmla {
namespace paged {
namespace {

struct ListingArguments {
  Work work;
  Deal deal;
};

__global__ void __launch_bounds__(kListingWarps* kWarpSize)
    listing_kernel(const ListingArguments args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int request = request_to_list();
  if (request < args.work.batch.requests) args.deal.list(args.work, request);
}

}  // namespace

void launch_listing(const Work& work, const Deal& deal, Stream stream) {
  launch<listing_kernel>(listing_shape(work.batch.requests), ListingArguments{work, deal}, stream);
}

Work work_of(const PagedAttentionParams& p) {
  if (p.memo.data && p.processors > MemoContents::kMostParts) {
    throw std::invalid_argument("the GPU has more SMs than a memo has room for");
  }
  const Tiling tiling = quickest(p, tiling_of(p, p.scratch));
  Work work(p, tiling, tiling.dealt_parts ? tiling.dealt_parts : p.processors);
  if (tiling.dealt_parts || is_too_short_to_cut(p, tiling)) work.results.records = nullptr;
  work.tiling.tries_apart = work.results.records && has_few_items(p, tiling);
  return work;
}

// A stride helps where some parts read much more than others. If few have work, they go first.
PartOrder order_of(const PagedAttentionParams& p, const Work& work) {
  const int parts = work.results.parts;
  bool uneven =
      !p.cutting.most && !has_few_rows(p) && tile_count(p, work.tiling.tile_bits) >= 3 * parts;
  if (work.tiling.dealt_parts) uneven = Load(p, work.tiling).items() < parts;
  int stride = uneven ? parts * 3 / 8 : 1;
  while (std::gcd(stride, parts) > 1) ++stride;
  return {stride, Divisor(parts)};
}

// A block that must find its work cannot tell that it began late, and a short call would suffer.
bool repays_prefetch(const PagedAttentionParams& p, const Work& work) {
  return p.memo.filled || !is_too_short_to_cut(p, work.tiling);
}

bool paces_tiles(const PagedAttentionParams& p, const Work& work) {
  return wants_pacing(p) && !work.tiling.dealt_parts;
}

void launch_merge(const PagedAttentionParams& p, const Work& work, Stream stream) {
  const int blocks = work.tiling.blocks_of(most_rows(p));
  const int64_t most_tiles = all_heads(p) * blocks * mean_room(p) >> work.tiling.tile_bits;
  launch_combine(work.results, 2 * most_tiles > p.processors, stream);
}

}  // namespace paged

size_t paged_scratch_bytes(const PagedAttentionParams& p) {
  const Work work(p, paged::tiling_of(p, true), p.processors);
  return work.results.scratch_bytes() + paged::Deal::bytes(p);
}

std::string paged_tiling(const PagedAttentionParams& p) {
  static_assert(std::has_unique_object_representations_v<Tiling>, "it has padding");
  const Tiling tiling = paged::work_of(p).tiling;
  return {reinterpret_cast<const char*>(&tiling), sizeof(tiling)};
}

uint64_t capture_id(Stream stream) {
  const DeviceGuard guard(stream.device);
  cudaStreamCaptureStatus status;
  unsigned long long id;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream.handle), &status, &id),
        "ask whether the stream is capturing");
  return status == cudaStreamCaptureStatusActive ? id + 1 : 0;
}

void launch_paged(const PagedAttentionParams& p, Stream stream) {
  using namespace paged;
  if (p.format == Format::kE4m3) return launch_e4m3(p, stream);
  if (p.format == Format::kInt8) return launch_int8(p, stream);
  if (p.format != Format::kPlain) {
    throw std::invalid_argument("there is no native kernel for the format of this paged cache");
  }
  p.q.dtype == Dtype::kBfloat16 ? launch_bfloat16(p, stream) : launch_float16(p, stream);
}

}  // namespace fmla
