// Asynchronous copies from global to shared memory.
#pragma once

#include <cuda.h>

#include "common/sm90/shared.cuh"

namespace fmla {

// The encodings that createpolicy gives for a whole access.
enum class L2Policy : uint64_t { kNormal = 0x1000000000000000, kEvictFirst = 0x12f0000000000000 };

// For a pointer that the compiler cannot tell is global.
FMLA_DEVICE int load_global(const int32_t* source) { return __ldca(source); }

FMLA_DEVICE void store_global(uint4* target, uint4 v) { *target = v; }

FMLA_DEVICE void store_global(uint4* target, uint4 v, L2Policy policy) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(target),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(static_cast<uint64_t>(policy)));
}

// These have no branch.
FMLA_DEVICE int load_global_if(bool live, const int* address, int otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.u32 %0, [%2]; }"
               : "+r"(otherwise)
               : "r"(uint32_t{live}), "l"(address));
  return otherwise;
}

FMLA_DEVICE void store_global_if(bool live, uint64_t address, uint2 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(
                   uint32_t{live}),
               "l"(address), "r"(v.x), "r"(v.y)
               : "memory");
}

FMLA_DEVICE void store_global_if(bool live, uint64_t address, uint4 v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          uint32_t{live}),
      "l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

// Copies 16 bytes. Where `live` is false it writes zeros and reads nothing.
FMLA_DEVICE void copy_async(uint32_t target, const void* source, bool live) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(live ? 16 : 0)
               : "memory");
}

FMLA_DEVICE void copy_async(uint32_t target, const void* source, bool live, L2Policy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target),
               "l"(source), "r"(live ? 16 : 0), "l"(static_cast<uint64_t>(policy))
               : "memory");
}

// The same for 16 bytes of row `index`, which is live unless negative. Written so, the address
// takes one instruction and not six.
template <int kOffset>
FMLA_DEVICE void copy_async_of_row(uint32_t target, const void* first_row, int index,
                                   uint32_t stride) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 low, high; .reg .b64 row; mov.b64 {low, high}, %1;"
      "  mad.lo.cc.u32 low, %2, %3, low; madc.hi.u32 high, %2, %3, high; mov.b64 row, {low, high};"
      "  setp.lt.s32 p, %2, 0; cp.async.cg.shared.global [%0], [row + %4], 16, p; }" ::"r"(target),
      "l"(first_row), "r"(index), "r"(stride), "n"(kOffset)
      : "memory");
}

FMLA_DEVICE void copy_async_8(uint32_t target, const void* source, bool live) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source),
               "r"(live ? 8 : 0)
               : "memory");
}

FMLA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Blocks until at most kInFlight of this thread's committed groups are unfinished.
template <int kInFlight>
FMLA_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

// Both addresses and the size are multiples of 16.
FMLA_DEVICE void copy_bulk(uint32_t target, const void* source, uint32_t bytes,
                           const Barrier& landed, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(landed.address()), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// Where a box begins in a tensor map of a paged cache (encode_cache_map).
struct BoxOrigin {
  int token, head, page;
};

FMLA_DEVICE void copy_box(uint32_t target, const CUtensorMap& map, BoxOrigin origin,
                          const Barrier& landed, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2, 0, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(&map), "r"(origin.token), "r"(origin.head), "r"(origin.page), "r"(landed.address()),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

FMLA_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Into L2. The address and the size are multiples of 16.
FMLA_DEVICE void prefetch_bytes(const void* source, uint32_t bytes, L2Policy policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source),
               "r"(bytes), "l"(static_cast<uint64_t>(policy)));
}

FMLA_DEVICE void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

}  // namespace fmla
