// The kernels of sparse attention for packed caches.
#include "common/loop/kernel.cuh"
#include "sparse/selected_tokens.cuh"

namespace fmla {

void launch_encoded_sparse(const LoopArguments<SelectedTokens>& args, Stream stream) {
  switch (args.format) {
    case Format::kV32:
      return launch_attention<V32>(args, stream);
    case Format::kV4:
      return launch_attention<V4>(args, stream);
    default:
      throw std::invalid_argument("sparse attention has no kernel for this format");
  }
}

}  // namespace fmla
