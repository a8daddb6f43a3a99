// Sparse decode and prefill, and their kernels for 16-bit caches.
#include "common/listing.cuh"
#include "common/loop/kernel.cuh"
#include "sparse/selected_tokens.cuh"

namespace fmla {

// Tokens mostly come from L2, so the products bound it. At 32 rows the wide loop is the faster.
int prefill_block_rows(int heads) { return heads <= 8 ? 8 : heads <= 16 ? 16 : 64; }

void launch_sparse(const SparseParams& params, Stream stream) {
  LoopArguments<SelectedTokens> args(params);
  // As in dense decode. Only prefill reads its tokens many times.
  if (!params.options.max_logits) args.policy = L2Policy::kEvictFirst;
  launch_listed(args, stream, [&] {
    if (params.format != Format::kPlain) return launch_encoded_sparse(args, stream);
    launch_plain(args, stream);
  });
}

}  // namespace fmla
