// The paged kernels for bfloat16 caches.
#include "paged/sm90/kernel.cuh"

namespace fmla::paged {

void launch_bfloat16(const PagedAttentionParams& p, Stream stream) {
  launch_widths<Bfloat16>(p, stream);
}

}  // namespace fmla::paged
