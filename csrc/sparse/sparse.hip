// Sparse decode and prefill on CDNA.
#include "common/cdna_loop/kernel.cuh"
#include "sparse/selected_tokens.cuh"

namespace fmla {

void launch_sparse(const SparseParams& params, Stream stream) {
  const LoopArguments<SelectedTokens> args(params);
  switch (params.format) {
    case Format::kPlain:
      return launch_plain(args, stream);
    case Format::kV32:
    case Format::kV32Fnuz:
      return launch_attention<V32>(args, stream);
    case Format::kV4:
    case Format::kV4Fnuz:
      return launch_attention<V4>(args, stream);
    default:
      throw std::invalid_argument("sparse attention has no kernel for this format");
  }
}

}  // namespace fmla
