// Shared memory by 32-bit address: plain and matrix accesses, and the phase barrier.
#pragma once

#include "common/sm90/warp.cuh"

namespace fmla {

constexpr int kSharedBytes = 227 * 1024;

FMLA_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same pointer. Left to itself, the compiler derives the base of shared memory from a slow
// special register wherever it is used.
FMLA_DEVICE void* held_in_register(void* shared) {
  return __cvta_shared_to_generic(uniform(shared_address(shared)));
}

FMLA_DEVICE uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

FMLA_DEVICE void store_shared(uint32_t address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

FMLA_DEVICE void store_shared(uint32_t address, uint2 v) {
  asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(v.x), "r"(v.y) : "memory");
}

// Four 8 x 8 matrices of 16-bit numbers. Lane 8 * m + r gives the address of row r of matrix m.
FMLA_DEVICE uint4 load_matrices(uint32_t address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

FMLA_DEVICE uint4 load_matrices_transposed(uint32_t address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

FMLA_DEVICE void store_matrices(uint32_t address, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

FMLA_DEVICE void store_matrices_transposed(uint32_t address, uint4 v) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

FMLA_DEVICE void store_matrices_transposed(uint32_t address, uint2 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
               "r"(v.x), "r"(v.y)
               : "memory");
}

// Orders ordinary shared-memory accesses before those of the tensor cores and the copy engine.
FMLA_DEVICE void fence_for_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// One lane can arrive for a warp that has synchronised, but racecheck does not follow that order.
#ifdef FMLA_EVERY_LANE_ARRIVES
constexpr int kWarpArrivals = kWarpSize;
#else
constexpr int kWarpArrivals = 1;
#endif

// Completes a phase once all arrivals, and all bytes announced, are in. Phases alternate 0, 1.
class Barrier {
 public:
  FMLA_DEVICE uint32_t address() const { return shared_address(&state_); }

  FMLA_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  // Has no branch, so it may stand between matrix products in flight.
  FMLA_DEVICE void arrive_if(bool condition) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(uint32_t{condition})
        : "memory");
  }

  // kWarpArrivals for each of `warps`, which stand for everything this warp has done so far.
  FMLA_DEVICE void arrive_for_warp(int warps = 1, bool condition = true) {
    sync_warp();
    if ((kWarpArrivals > 1 || elect_lane()) & condition) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(warps)
                   : "memory");
    }
  }

  FMLA_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier copy_async calls have landed.
  FMLA_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  FMLA_DEVICE bool has_completed(int phase) const {
    uint32_t done;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(phase)
        : "memory");
    return done;
  }

  // Waits, but not for long.
  FMLA_DEVICE bool completes_soon(int phase) const {
    uint32_t done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(phase)
        : "memory");
    return done;
  }

  FMLA_DEVICE void wait(int phase) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "  @!p bra again; }" ::"r"(address()),
        "r"(phase)
        : "memory");
  }

 private:
  uint64_t state_;
};

}  // namespace fmla
