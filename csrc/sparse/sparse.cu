// Sparse decode and prefill, and their kernels for 16-bit caches.
#include "common/listing.cuh"
#include "common/loop/kernel.cuh"
#include "sparse/selected_tokens.cuh"

namespace fmla {

void launch_sparse(const SparseParams& params, Stream stream) {
  if (params.kernel == SparseKernel::kFolded || params.kernel == SparseKernel::kPieces)
    return launch_narrow_prefill(params, stream);
  LoopArguments<SelectedTokens> args(params);
  // As in dense decode. Only prefill reads its tokens many times.
  if (!params.options.max_logits) args.policy = L2Policy::kEvictFirst;
  if (params.kernel == SparseKernel::kLockstep) return launch_lockstep(args, stream);
  launch_listed(args, stream, [&] {
    if (params.format != Format::kPlain) return launch_encoded_sparse(args, stream);
    launch_plain(args, stream);
  });
}

}  // namespace fmla
