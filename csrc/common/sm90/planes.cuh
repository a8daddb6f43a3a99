// Copies out of a cache in which each page and head is a plane: some lines of contiguous bytes.
#pragma once

#include "common/sm90/copy.cuh"
#include "common/sm90/launch.cuh"

namespace fmla {

struct Axis {
  int64_t size, stride_bytes;
};

struct Planes {
  const std::byte* data;
  int64_t line_bytes;
  Axis lines, heads, pages;
};

// A box lands line after line. Swizzled lines have 64 or 128 bytes, and bits 4 and up of an address
// are flipped by bits 7 and up, as far as that stays within a line.
struct Box {
  int line_bytes, lines;
  bool swizzled;
};

// Returns false where the copy engine cannot address these planes.
inline bool encode_planes(CUtensorMap& map, const Planes& planes, const Box& box) {
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(planes.line_bytes / 2)}, strides[3];
  int rank = 1;
  for (const Axis& axis : {planes.lines, planes.heads, planes.pages}) {
    if (axis.size == 0 || (axis.size > 1 && axis.stride_bytes == 0)) return false;
    strides[rank - 1] = axis.size > 1 ? axis.stride_bytes : 128;
    sizes[rank++] = axis.size;
  }
  if (planes.lines.size < box.lines) return false;
  const cuuint32_t extents[] = {static_cast<cuuint32_t>(box.line_bytes / 2),
                                static_cast<cuuint32_t>(box.lines), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = !box.swizzled          ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box.line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                            : CU_TENSOR_MAP_SWIZZLE_128B;
  const auto encode = map_encoder();
  return encode &&
         encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<std::byte*>(planes.data),
                sizes, strides, extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

struct PlaneOrigin {
  int byte, line, head, page;
};

FMLA_DEVICE void copy_box(uint32_t target, const CUtensorMap& map, PlaneOrigin origin,
                          const Barrier& landed, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(origin.byte >> 1), "r"(origin.line), "r"(origin.head), "r"(origin.page),
      "r"(landed.address()), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// Copies the first `bytes` of 16, and writes zeros for the rest.
FMLA_DEVICE void copy_async_first(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

FMLA_DEVICE void copy_async_4(uint32_t target, const void* source, bool live) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
               "r"(live ? 4 : 0)
               : "memory");
}

}  // namespace fmla
