// Warpgroup matrix products: D[64, N] += A[64, K] B[K, N] in float32, where K is 32 bytes.
//
// Thread 32 * w + 4 * g + t of the warpgroup holds, as d[4 * j + 2 * h + e], the element in
// row 16 * w + 8 * h + g and column 8 * j + 2 * t + e.
#pragma once

#include <type_traits>

#include "common/sm90/numbers.cuh"

namespace fmla {

// Which axis of an operand is contiguous in shared memory: the summed one, or the other.
enum class Major { kInner, kOuter };

// An operand in shared memory, made of 1 KiB atoms of 8 rows x 128 bytes in the 128-byte swizzle.
// The next 8 rows are `group_bytes` on; the next 128 bytes of a row are `line_bytes` on.
template <Major kMajor>
struct Operand {
  static constexpr int kTransposed = kMajor == Major::kOuter;
  uint32_t low, high;

  static FMLA_DEVICE Operand at(uint32_t address, uint32_t group_bytes,
                                uint32_t line_bytes = 1024) {
    constexpr uint32_t kSwizzle128 = 1;
    return {(address & 0x3ffff) >> 4 | (line_bytes >> 4) << 16,
            group_bytes >> 4 | kSwizzle128 << 30};
  }
  FMLA_DEVICE Operand operator+(int bytes) const { return {low + (bytes >> 4), high}; }
  FMLA_DEVICE Operand rows_on(int rows) const { return {low + rows / 8 * (high & 0xffff), high}; }
  // Keeps what is derived from it in its loop: hoisted, it would not fit the uniform registers.
  FMLA_DEVICE Operand fresh() const { return {static_cast<uint32_t>(uniform(low)), high}; }
  // Has it worked out here, and not where it is used.
  FMLA_DEVICE void pin() { asm volatile("" : "+r"(low)); }
  FMLA_DEVICE uint64_t descriptor() const { return uint64_t{high} << 32 | low; }
};

// Keeps the compiler from moving accesses to these registers across this point.
template <int kCount>
FMLA_DEVICE void pin(float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int kBlocks, int kCount>
FMLA_DEVICE void pin(float (&d)[kBlocks][kCount]) {
#pragma unroll
  for (auto& block : d) pin(block);
}

template <int kCount>
FMLA_DEVICE void pin(uint4 (&a)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("" : "+r"(a[i].x), "+r"(a[i].y), "+r"(a[i].z), "+r"(a[i].w)::"memory");
  }
}

// Products go in batches. Pin the registers that a batch reads before it begins.
FMLA_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FMLA_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Blocks until at most kInFlight batches are unfinished, after which `results` may be read.
template <int kInFlight, class... Sums>
FMLA_DEVICE void wait_products(Sums&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
  (pin(results), ...);
}

// clang-format off
#define FMLA_NAMES_4 "%0, %1, %2, %3"
#define FMLA_NAMES_8 FMLA_NAMES_4 ", %4, %5, %6, %7"
#define FMLA_NAMES_16 FMLA_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FMLA_NAMES_32 FMLA_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FMLA_NAMES_64 FMLA_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FMLA_BIND_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FMLA_BIND_8(i) FMLA_BIND_4(i), FMLA_BIND_4(i + 4)
#define FMLA_BIND_16(i) FMLA_BIND_8(i), FMLA_BIND_8(i + 8)
#define FMLA_BIND_32(i) FMLA_BIND_16(i), FMLA_BIND_16(i + 16)
#define FMLA_BIND_64(i) FMLA_BIND_32(i), FMLA_BIND_32(i + 32)

#define FMLA_WGMMA_OF(types, n, count, operands, ...)                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types                              \
               " {" FMLA_NAMES_##count "}, " operands ";" : FMLA_BIND_##count(0) : __VA_ARGS__)
#define FMLA_WGMMA(...)                                                                  \
  if constexpr (std::is_same_v<Element, Bfloat16>) FMLA_WGMMA_OF("k16.f32.bf16.bf16", __VA_ARGS__); \
  else FMLA_WGMMA_OF("k16.f32.f16.f16", __VA_ARGS__)

// Both operands in shared memory; N is twice kCount. Without kAdd, D is overwritten.
template <class Element, bool kAdd = true, int kCount, class A, class B>
FMLA_DEVICE void multiply(float (&d)[kCount], A a, B b) {
#define FMLA_INPUTS "l"(a.descriptor()), "l"(b.descriptor()), "n"(int{kAdd}), "n"(A::kTransposed), "n"(B::kTransposed)
  if constexpr (std::is_same_v<Element, E4m3>) {  // its sums keep only 14 bits
    static_assert(!A::kTransposed && !B::kTransposed);
    if constexpr (kCount == 8) {
      FMLA_WGMMA_OF("k32.f32.e4m3.e4m3", 16, 8, "%8, %9, %10, 1, 1", FMLA_INPUTS);
    } else if constexpr (kCount == 16) {
      FMLA_WGMMA_OF("k32.f32.e4m3.e4m3", 32, 16, "%16, %17, %18, 1, 1", FMLA_INPUTS);
    } else {
      static_assert(kCount == 32, "N must be 16, 32 or 64");
      FMLA_WGMMA_OF("k32.f32.e4m3.e4m3", 64, 32, "%32, %33, %34, 1, 1", FMLA_INPUTS);
    }
  } else if constexpr (kCount == 4) {
    FMLA_WGMMA(8, 4, "%4, %5, %6, 1, 1, %7, %8", FMLA_INPUTS);
  } else if constexpr (kCount == 8) {
    FMLA_WGMMA(16, 8, "%8, %9, %10, 1, 1, %11, %12", FMLA_INPUTS);
  } else if constexpr (kCount == 16) {
    FMLA_WGMMA(32, 16, "%16, %17, %18, 1, 1, %19, %20", FMLA_INPUTS);
  } else if constexpr (kCount == 32) {
    FMLA_WGMMA(64, 32, "%32, %33, %34, 1, 1, %35, %36", FMLA_INPUTS);
  } else {
    static_assert(kCount == 64, "N must be 8, 16, 32, 64 or 128");
    FMLA_WGMMA(128, 64, "%64, %65, %66, 1, 1, %67, %68", FMLA_INPUTS);
  }
#undef FMLA_INPUTS
}

// A in registers, as load_matrices gives it.
template <class Element, bool kAdd = true, int kCount, class B>
FMLA_DEVICE void multiply(float (&d)[kCount], uint4 a, B b) {
#define FMLA_INPUTS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()), "n"(int{kAdd}), "n"(B::kTransposed)
  if constexpr (kCount == 8) {
    FMLA_WGMMA(16, 8, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14", FMLA_INPUTS);
  } else if constexpr (kCount == 16) {
    FMLA_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", FMLA_INPUTS);
  } else if constexpr (kCount == 32) {
    FMLA_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", FMLA_INPUTS);
  } else {
    static_assert(kCount == 64, "N must be 16, 32, 64 or 128");
    FMLA_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", FMLA_INPUTS);
  }
#undef FMLA_INPUTS
}
// clang-format on

}  // namespace fmla
