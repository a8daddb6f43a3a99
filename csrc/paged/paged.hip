// Chooses the kernel of a paged-attention call on CDNA.
#include "paged/cdna/kernel.cuh"

namespace fmla {
namespace {

// Calls `body` with the type of the call's loop.
template <class Element, class Body>
auto with_plain_loop(const PagedAttentionParams& p, Body body) {
  const auto has = [&](int keys, int values) {
    return p.keys.channels == keys && p.values.channels == values;
  };
  if (!p.values.along_tokens) {
    if (has(64, 64)) return body.template operator()<PagedLoop<Element, 2, 64, 64>>();
    if (has(128, 128)) return body.template operator()<PagedLoop<Element, 2, 128, 128>>();
    if (has(192, 128)) return body.template operator()<PagedLoop<Element, 2, 192, 128>>();
    if (has(256, 256)) return body.template operator()<PagedLoop<Element, 2, 256, 256>>();
  } else if (has(128, 128)) {
    return body.template operator()<PagedLoop<Element, 2, 128, 128, TokenRuns>>();
  }
  throw std::invalid_argument("paged attention has no kernel for these widths");
}

template <class Body>
auto with_loop(const PagedAttentionParams& p, Body body) {
  if (p.format == Format::kPlain) {
    return p.q.dtype == Dtype::kFloat16 ? with_plain_loop<Float16>(p, body)
                                        : with_plain_loop<Bfloat16>(p, body);
  }
  if (p.keys.channels != 128 || p.values.channels != 128) {
    throw std::invalid_argument("paged attention has no kernel for an 8-bit cache of these widths");
  }
  if (!p.values.along_tokens) return body.template operator()<PagedLoop<Float16, 1, 128, 128>>();
  return body.template operator()<PagedLoop<Float16, 1, 128, 128, TokenRuns>>();
}

// A tile is one step. The costs are estimates: a decode's step waits for memory, and a prefill's
// has all four waves multiply.
template <class Loop>
Work work_of(const PagedAttentionParams& p) {
  const Tiling tiling{.tile_bits = std::countr_zero<uint32_t>(kStepTokens),
                      .row_bits = std::countr_zero<uint32_t>(kBlockWaves * kLines),
                      .few_rows = kLines,
                      .head_bits = 0,
                      .item_cost = 6,
                      .few_cost = Divisor(2),
                      .many_cost = Divisor(3),
                      .least_share = 12};
  return Work(p, tiling, p.processors * Loop::kBlocksPerProcessor);
}

}  // namespace

size_t paged_scratch_bytes(const PagedAttentionParams& p) {
  return with_loop(p, [&]<class Loop>() { return work_of<Loop>(p).results.scratch_bytes(); });
}

void launch_paged(const PagedAttentionParams& p, Stream stream) {
  with_loop(p, [&]<class Loop>() {
    const PagedArguments args{work_of<Loop>(p), Scoring(p), p.keys, p.values, p.format};
    const ItemResults& results = args.work.results;
    launch<paged_kernel<Loop>>({.grid = dim3(results.parts), .threads = kBlockThreads}, args, stream);
    if (results.records) launch_combine(results, stream);
  });
}

}  // namespace fmla
