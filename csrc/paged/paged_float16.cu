// The paged kernels for float16 caches.
#include "paged/sm90/kernel.cuh"

namespace fmla::paged {

void launch_float16(const PagedAttentionParams& p, Stream stream) {
  launch_widths<Float16>(p, stream);
}

}  // namespace fmla::paged
