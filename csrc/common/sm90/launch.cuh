// The host side of a launch.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>

#include "params.h"

namespace fmla {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "find the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "select the tensors' device");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_, previous_;
};

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;  // the same for every launch of one kernel
};

// The kernel may start early, so it must call wait_for_previous_kernel.
template <auto kKernel, class Arguments>
void launch(const LaunchShape& shape, const Arguments& arguments, Stream stream) {
  DeviceGuard guard(stream.device);
  static std::atomic<uint64_t> prepared_devices;
  const uint64_t device_bit = stream.device < 64 ? uint64_t{1} << stream.device : 0;
  if (shape.shared_bytes && !(prepared_devices & device_bit)) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.shared_bytes),
          "reserve shared memory");
    prepared_devices |= device_bit;
  }

  cudaLaunchAttribute early_start{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream.handle),
                                  .attrs = &early_start,
                                  .numAttrs = 1};
  check(cudaLaunchKernelEx(&config, kKernel, arguments), "launch a kernel");
}

// Null if the driver has none.
inline auto map_encoder() {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "find cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  return encode;
}

// What a box takes of each of its 8 tokens: `chunks` runs of `run_bytes`, from `first_byte` on.
// In shared memory a run has `pitch_bytes`, filled up with zeros; a pitch of 128 is swizzled.
struct BoxShape {
  int first_byte, chunks, run_bytes = 128, pitch_bytes = 128;
};

// Describes a cache to the copy engine as [page, head, chunk, token, 32-bit word]. Returns false
// where the engine cannot address this cache.
inline bool encode_cache_map(CUtensorMap& map, const PagedCache& cache, int heads, BoxShape shape) {
  const auto encode = map_encoder();
  if (!encode || cache.pages == 0 || cache.page_size % 8) return false;

  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {wide(shape.run_bytes / 4), wide(cache.page_size), wide(shape.chunks),
                              wide(heads), wide(cache.pages)};
  const cuuint64_t strides[] = {wide(cache.token_stride_bytes), 128,
                                wide(heads > 1 ? cache.head_stride_bytes : 128),
                                wide(cache.pages > 1 ? cache.page_stride_bytes : 128)};
  for (const cuuint64_t stride : strides) {
    if (stride == 0) return false;
  }
  const cuuint32_t box[] = {shape.pitch_bytes / 4u, 8, static_cast<cuuint32_t>(shape.chunks), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 5,
                const_cast<std::byte*>(cache.data) + shape.first_byte, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                shape.pitch_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace fmla
