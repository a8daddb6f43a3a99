// Chooses the kernel of a paged-attention call on CDNA.
#include "paged/cdna/kernel.cuh"

namespace fmla {
namespace {

template <class Element, int kNumberBytes, int kKeyChannels, int kValueChannels,
          template <int, int> class ValueRuns = ChannelRuns>
using Tag =
    std::type_identity<PagedLoop<Element, kNumberBytes, kKeyChannels, kValueChannels, ValueRuns>>;

// Calls `body` with the Tag of the call's loop.
template <class Element, int kNumberBytes, class Body>
auto with_widths(const PagedAttentionParams& p, Body body) {
  const auto has = [&](int keys, int values) {
    return p.keys.channels == keys && p.values.channels == values;
  };
  const auto in_any_layout = [&]<int kWidth>(std::integral_constant<int, kWidth>) {
    if (!p.values.along_tokens) return body(Tag<Element, kNumberBytes, kWidth, kWidth>{});
    return body(Tag<Element, kNumberBytes, kWidth, kWidth, TokenRuns>{});
  };
  if (has(64, 64)) return in_any_layout(std::integral_constant<int, 64>{});
  if (has(128, 128)) return in_any_layout(std::integral_constant<int, 128>{});
  if constexpr (kNumberBytes == 2) {
    if (has(192, 128) && !p.values.along_tokens) return body(Tag<Element, 2, 192, 128>{});
    if (has(256, 256) && !p.values.along_tokens) return body(Tag<Element, 2, 256, 256>{});
  }
  throw std::invalid_argument("paged attention has no kernel for these widths in this cache");
}

template <class Body>
auto with_loop(const PagedAttentionParams& p, Body body) {
  if (p.format != Format::kPlain) return with_widths<Float16, 1>(p, body);
  if (p.q.dtype == Dtype::kFloat16) return with_widths<Float16, 2>(p, body);
  return with_widths<Bfloat16, 2>(p, body);
}

// A tile is one step. The costs are estimates: a decode's step waits for memory, and a prefill's
// has all four waves multiply.
template <class Loop>
Work work_of(const PagedAttentionParams& p) {
  const Tiling tiling{.tile_bits = std::countr_zero<uint32_t>(kStepTokens),
                      .row_bits = std::countr_zero<uint32_t>(kBlockWaves * kLines),
                      .few_rows = kLines,
                      .head_bits = 0,
                      .few = {6, Divisor(2)},
                      .many = {6, Divisor(3)},
                      .least_share = 12};
  return Work(p, tiling, p.processors * Loop::kBlocksPerProcessor);
}

}  // namespace

size_t paged_scratch_bytes(const PagedAttentionParams& p) {
  return with_loop(p, [&]<class Loop>(std::type_identity<Loop>) {
    return work_of<Loop>(p).results.scratch_bytes();
  });
}

// These kernels keep no memo.
std::string paged_tiling(const PagedAttentionParams&) { return {}; }
uint64_t capture_id(Stream) { return 0; }

void launch_paged(const PagedAttentionParams& p, Stream stream) {
  with_loop(p, [&]<class Loop>(std::type_identity<Loop>) {
    const PagedArguments args{work_of<Loop>(p), Scoring(p), p.keys, p.values, p.format};
    const ItemResults& results = args.work.results;
    launch<paged_kernel<Loop>>({.grid = dim3(results.parts), .threads = kBlockThreads}, args,
                               stream);
    if (results.records) launch_combine(results, false, stream);
  });
}

}  // namespace fmla
