// Dense MLA decode, and its kernels for 16-bit caches.
#include "common/listing.cuh"
#include "common/loop/kernel.cuh"
#include "mla/paged_tokens.cuh"

namespace fmla {

void launch_mla_decode(const MlaDecodeParams& params, Stream stream) {
  LoopArguments<PagedTokens> args(params);
  // Tokens that few blocks read should not push the partial results out of L2.
  if (params.q.queries * params.q.group <= 128) args.policy = L2Policy::kEvictFirst;
  launch_listed(args, stream, [&] {
    if (params.format != Format::kPlain) return launch_encoded_decode(args, stream);
    launch_plain(args, stream);
  });
}

}  // namespace fmla
