// Sparse decode and prefill, and their kernels for 16-bit caches.
#include "common/listing.cuh"
#include "common/loop/kernel.cuh"
#include "sparse/selected_tokens.cuh"

namespace fmla {

// Tokens mostly come from L2, so the products bound it. At 32 rows the wide loop is the faster.
int prefill_block_rows(int heads) { return heads <= 8 ? 8 : heads <= 16 ? 16 : 64; }

void launch_sparse(const SparseParams& params, Stream stream) {
  LoopArguments<SelectedTokens> args(params, 1);
  const bool prefill = params.options.max_logits;
  // As in dense decode. Only prefill reads its tokens many times.
  if (!prefill) args.policy = L2Policy::kEvictFirst;
  if (prefill && params.format == Format::kPlain) {  // the grid stays, and there are no pieces
    args.results.grid.rows_per_block = prefill_block_rows(params.q.group);
  }
  launch_listed(args, stream, [&] {
    if (params.format != Format::kPlain) return launch_encoded_sparse(args, stream);
    launch_plain(args, stream);
  });
}

}  // namespace fmla
