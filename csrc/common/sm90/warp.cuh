// Lane exchanges, block barriers, register budgets and the order of dependent kernels.
#pragma once

#include <cstdint>

#define FMLA_DEVICE __device__ __forceinline__

namespace fmla {

constexpr int kWarpSize = 32;
constexpr int kGroupWarps = 4;  // in a warpgroup
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr unsigned kAllLanes = 0xffffffff;

// Calls body<0>() to body<kCount - 1>(), for loops whose index has to be a template argument.
template <int kCount, int kIndex = 0, class Body>
FMLA_DEVICE void unrolled(Body body) {
  body.template operator()<kIndex>();
  if constexpr (kIndex + 1 < kCount) unrolled<kCount, kIndex + 1>(body);
}

FMLA_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }

// For loops short of registers: what is derived from this is computed on the spot, not kept.
FMLA_DEVICE uint32_t fresh_lane_id() {
  uint32_t lane = lane_id();
  asm volatile("" : "+r"(lane));
  return lane;
}

template <class T>
FMLA_DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// From one of the kLanes consecutive lanes that this one is among.
template <int kLanes, class T>
FMLA_DEVICE T from_team(T value, int member) {
  return __shfl_sync(kAllLanes, value, member, kLanes);
}

template <class T>
FMLA_DEVICE T* pointer_from_lane(T* pointer, int lane) {
  return reinterpret_cast<T*>(from_lane(reinterpret_cast<uint64_t>(pointer), lane));
}

template <class T>
FMLA_DEVICE T from_lane_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

template <class T>
FMLA_DEVICE T from_lane_below(T value, int distance) {
  return __shfl_up_sync(kAllLanes, value, distance);
}

// Tells the compiler that all lanes agree, so that the value can live in a uniform register.
FMLA_DEVICE int uniform(int value) { return from_lane(value, 0); }

FMLA_DEVICE int warp_id() { return uniform(threadIdx.x / kWarpSize); }
FMLA_DEVICE uint32_t lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }
FMLA_DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition); }
FMLA_DEVICE int count_lanes(uint32_t lanes) { return __popc(lanes); }
FMLA_DEVICE int first_lane(uint32_t lanes) { return __ffs(lanes) - 1; }
FMLA_DEVICE void sync_warp() { __syncwarp(); }

// For values from 0 to 2^53: the hardware sums 32 bits at a time.
FMLA_DEVICE int64_t sum_over_warp(int64_t value) {
  constexpr int kLowBits = 26;
  const uint32_t low = value & ((1 << kLowBits) - 1), high = value >> kLowBits;
  return (int64_t{__reduce_add_sync(kAllLanes, high)} << kLowBits) +
         __reduce_add_sync(kAllLanes, low);
}

FMLA_DEVICE int max_over_warp(int value) { return __reduce_max_sync(kAllLanes, value); }

// True in one lane of a converged warp.
FMLA_DEVICE bool elect_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// A barrier among kThreads threads. Id 0 belongs to __syncthreads.
template <int kId, int kThreads>
FMLA_DEVICE void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

// Barriers whose id is not a constant. Threads that only arrive do not wait.
template <int kThreads>
FMLA_DEVICE void sync_threads_at(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
FMLA_DEVICE void arrive_at(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// The same barrier, which also takes a vote.
template <int kId, int kThreads>
FMLA_DEVICE bool any_thread(bool condition) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(uint32_t{condition}), "n"(kId), "n"(kThreads)
      : "memory");
  return any;
}

// Moves a warpgroup from the kernel's kLaunched registers a thread to kWanted.
template <int kLaunched, int kWanted>
FMLA_DEVICE void set_registers() {
  if constexpr (kWanted > kLaunched) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWanted));
  } else if constexpr (kWanted < kLaunched) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kWanted));
  }
}

// Each warp reads one 64-byte line of a kernel's arguments. The constant cache starts
// cold, and its misses would otherwise come one after another on the critical path.
template <class Arguments>
FMLA_DEVICE void warm_arguments(const Arguments& arguments) {
  const int word = warp_id() * 16;
  const int value =
      reinterpret_cast<const int*>(&arguments)[word < sizeof(Arguments) / 4 ? word : 0];
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0x5eed5eed; @p nanosleep.u32 0; }" ::"r"(value));
}

// A kernel may start before the one ahead of it ends. Before this it writes no global memory, and
// reads it only with `load_early`, which leaves nothing stale in the SM's cache.
FMLA_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
FMLA_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// For a kernel in which no other thread lets the next start. That one may then read what this
// thread has written or seen, with `load_early`, before it waits.
FMLA_DEVICE void publish_to_next_kernel() {
  __threadfence();
  let_next_kernel_start();
}

// The assembler lifts a plain wait above the arithmetic before it, but not out of a loop, though
// this one never repeats.
FMLA_DEVICE void wait_for_previous_kernel_only_now() {
  asm volatile(
      "{ .reg .pred p; .reg .u32 id; mov.u32 id, %smid; setp.eq.s32 p, id, -1;"
      "  again: griddepcontrol.wait; @p bra again; }" ::
          : "memory");
}

// The same address in global memory, worked out here and not where it is used.
template <class T>
FMLA_DEVICE T* settled(T* address) {
  size_t bits = __cvta_generic_to_global(address);
  asm volatile("" : "+l"(bits));
  return static_cast<T*>(__cvta_global_to_generic(bits));
}

template <class T>
FMLA_DEVICE T load_early(const T& source) {
  T value;
#pragma unroll
  for (int word = 0; word < sizeof(T) / sizeof(int); ++word) {
    reinterpret_cast<int*>(&value)[word] = reinterpret_cast<const volatile int*>(&source)[word];
  }
  return value;
}

}  // namespace fmla
