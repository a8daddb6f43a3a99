// Sparse decode and prefill, and their kernels for 16-bit caches.
#include "common/listing.cuh"
#include "common/loop/kernel.cuh"
#include "sparse/selected_tokens.cuh"

namespace fmla {

void launch_sparse(const SparseParams& params, Stream stream) {
  LoopArguments<SelectedTokens> args(params, 1);
  // As in dense decode. Only prefill, which has max_logits, reads its tokens many times.
  if (!params.options.max_logits) args.policy = L2Policy::kEvictFirst;
  launch_listed(args, stream, [&] {
    if (params.format != Format::kPlain) return launch_encoded_sparse(args, stream);
    launch_plain(args, stream);
  });
}

}  // namespace fmla
