// Dense MLA decode on CDNA.
#include "common/cdna_loop/kernel.cuh"
#include "mla/page_source.cuh"

namespace fmla {

void launch_mla_decode(const MlaDecodeParams& params, Stream stream) {
  const LoopArguments<PageSource<>> args(params);
  switch (params.format) {
    case Format::kPlain:
      return launch_plain(args, stream);
    case Format::kE4m3:
    case Format::kE4m3Fnuz:
    case Format::kE5m2:
    case Format::kInt8:
      return launch_attention<Bytes<9>>(args, stream);
    case Format::kV32:
    case Format::kV32Fnuz:
      return launch_attention<V32>(args, stream);
    default:
      throw std::invalid_argument("dense decode has no kernel for this format");
  }
}

}  // namespace fmla
