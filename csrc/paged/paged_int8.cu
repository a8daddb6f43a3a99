// The paged kernels for int8 caches.
#include "paged/sm90/kernel.cuh"

namespace fmla::paged {

void launch_int8(const PagedAttentionParams& p, Stream stream) { launch_widths<Int8>(p, stream); }

}  // namespace fmla::paged
