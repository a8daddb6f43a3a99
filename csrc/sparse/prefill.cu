// Sparse prefill of up to 16 heads over a 16-bit cache. An SM gathers only so many tokens a second,
// so a few queries go to the SMs piece by piece, and a second kernel folds those.
#include "common/loop/kernel.cuh"
#include "sparse/prefill_tokens.cuh"

namespace fmla {
namespace {

struct FoldArguments {
  Results results;
  const RowStatistics* statistics;
  int pieces;  // of a query
};

// A block has one head of one query, and a thread four channels.
template <class Element>
__global__ void __launch_bounds__(kValueWidth / 4) fold_kernel(const FoldArguments args) {
  constexpr int kInFlight = 4;
  let_next_kernel_start();
  const Results& r = args.results;
  const Row row{blockIdx.x, 0, blockIdx.y, true};
  wait_for_previous_kernel();
  const float sink = element_or(r.options.sink, row.head, -kInfinity);

  Fold fold;
  float totals[4] = {}, peak = -kInfinity;
#pragma unroll 1
  for (int first = 0; first < args.pieces; first += kInFlight) {
    float4 values[kInFlight];
    RowStatistics statistics[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slot = row.batch * args.pieces + min(first + i, args.pieces - 1);
      const int at = slot * r.grid.rows_per_block + row.head;
      values[i] =
          reinterpret_cast<const float4*>(r.partials.out)[at * (kValueWidth / 4) + threadIdx.x];
      statistics[i] = args.statistics[at];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i == args.pieces) break;
      const FoldStep step = fold.add(statistics[i].softmax);
      peak = fmaxf(peak, statistics[i].max_logit);
#pragma unroll
      for (int j = 0; j < 4; ++j) totals[j] = step(totals[j], (&values[i].x)[j]);
    }
  }

  const float normaliser = fold.normaliser(sink);
  reinterpret_cast<uint2*>(row.in(r.q.out))[threadIdx.x] = {
      Element::pack(totals[0] * normaliser, totals[1] * normaliser),
      Element::pack(totals[2] * normaliser, totals[3] * normaliser)};
  if (threadIdx.x > 0) return;
  fold.softmax.store_statistics(r.q, row);
  r.options.max_logits[row.offset(r.q.lse)] = peak;
}

template <class Storage>
void launch_storage(const LoopArguments<PrefillTokens>& args, Stream stream) {
  const Results& results = args.results;
  results.grid.rows_per_block == 8 ? launch_loop<Narrow<Storage, 8>>(args, stream)
                                   : launch_loop<Narrow<Storage, 16>>(args, stream);
  if (!args.source.by_pieces) return;
  const int pieces = args.source.requests.value;
  launch<fold_kernel<typename Storage::Element>>(
      {.grid = dim3(args.sharing.requests / pieces, results.q.group), .threads = kValueWidth / 4},
      FoldArguments{results, args.source.statistics, pieces}, stream);
}

}  // namespace

void launch_narrow_prefill(const SparseParams& params, Stream stream) {
  LoopArguments<PrefillTokens> args(params);
  args.results.partials = {.out = params.scratch};
  with_plain(params.q, [&]<class Storage>(Storage) { launch_storage<Storage>(args, stream); });
}

}  // namespace fmla
