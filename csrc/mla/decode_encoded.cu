// The kernels of dense MLA decode for 8-bit and packed caches.
#include "common/loop/kernel.cuh"
#include "mla/paged_tokens.cuh"

namespace fmla {
namespace {

template <class Storage>
void launch_bytes(const LoopArguments<PagedTokens>& args, Stream stream) {
  if (has_fp8_scores(args.results.q)) return launch_attention<Storage, Fp8>(args, stream);
  launch_attention<Storage>(args, stream);
}

}  // namespace

void launch_encoded_decode(const LoopArguments<PagedTokens>& args, Stream stream) {
  switch (args.format) {
    case Format::kE4m3:
    case Format::kE5m2:
    case Format::kInt8:
      if (args.results.q.rope.data) return launch_bytes<Bytes<9>>(args, stream);
      return launch_bytes<Bytes<8>>(args, stream);
    case Format::kV32:
      return launch_attention<V32>(args, stream);
    default:
      throw std::invalid_argument("dense decode has no kernel for this format");
  }
}

}  // namespace fmla
