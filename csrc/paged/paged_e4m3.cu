// The paged kernels for e4m3 caches.
#include "paged/sm90/kernel.cuh"

namespace fmla::paged {

void launch_e4m3(const PagedAttentionParams& p, Stream stream) { launch_widths<E4m3>(p, stream); }

}  // namespace fmla::paged
