// The host side of a launch.
#pragma once

#include <stdexcept>
#include <string>

#include "common/cdna/language.cuh"
#include "common/cdna/runtime.h"
#include "params.h"

namespace fmla {

inline void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  hipGetLastError();
  throw std::runtime_error(std::string("HIP failed to ") + action + ": " +
                           hipGetErrorString(status));
}

struct LaunchShape {
  dim3 grid;
  int threads;
};

template <auto kKernel, class Arguments>
void launch(const LaunchShape& shape, Arguments arguments, Stream stream) {
  int previous;
  check(hipGetDevice(&previous), "find the current device");
  if (previous != stream.device) check(hipSetDevice(stream.device), "select the tensors' device");
  void* addresses[] = {&arguments};
  const hipError_t status =
      hipLaunchKernel(reinterpret_cast<const void*>(kKernel), shape.grid, dim3(shape.threads),
                      addresses, 0, static_cast<hipStream_t>(stream.handle));
  if (previous != stream.device) hipSetDevice(previous);
  check(status, "launch a kernel");
}

}  // namespace fmla
