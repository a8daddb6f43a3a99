// Chooses the kernel of a paged-attention call on CDNA.
#include "common/arch.cuh"

namespace fmla {

size_t paged_scratch_bytes(const PagedAttentionParams&) { return 0; }

void launch_paged(const PagedAttentionParams&, Stream) {
  throw std::invalid_argument("there is no native kernel for this paged cache");
}

}  // namespace fmla
