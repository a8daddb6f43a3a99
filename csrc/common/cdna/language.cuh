// The little of the HIP language that the kernels use, from the compiler's builtins. With no header
// or device library of ROCm's involved, any clang builds the code that the tests execute.
#pragma once

// First: once __device__ is defined, clang's <new> asks for a device-side malloc.
#include <cstdint>
#include <new>

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
// A second argument, CUDA's blocks to a processor, has no counterpart.
#define __launch_bounds__(threads, ...) \
  __attribute__((amdgpu_flat_work_group_size(threads, threads)))

#define FMLA_DEVICE __device__ inline __attribute__((always_inline))

struct dim3 {
  uint32_t x, y, z;
  constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};

#define threadIdx dim3(__builtin_amdgcn_workitem_id_x())
#define blockIdx dim3(__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y())
// The hidden arguments of a version 5 code object begin with the grid's size in blocks.
#define gridDim (*(const dim3*)__builtin_amdgcn_implicitarg_ptr())

namespace fmla {

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T x, y;
};

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T x, y, z, w;
};

using float2 = Two<float>;
using uint2 = Two<uint32_t>;
using float4 = Four<float>;
using int4 = Four<int>;
using uint4 = Four<uint32_t>;

template <class To, class From>
FMLA_DEVICE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

FMLA_DEVICE int __float_as_int(float x) { return bits_as<int>(x); }
FMLA_DEVICE uint32_t __float_as_uint(float x) { return bits_as<uint32_t>(x); }
FMLA_DEVICE float __int_as_float(int bits) { return bits_as<float>(bits); }
FMLA_DEVICE float __uint_as_float(uint32_t bits) { return bits_as<float>(bits); }
FMLA_DEVICE uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
FMLA_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
FMLA_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }

template <class T>
FMLA_DEVICE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FMLA_DEVICE T max(T a, T b) {
  return a < b ? b : a;
}

// Loads from global memory stay in flight across it.
FMLA_DEVICE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

}  // namespace fmla
