// The functions of the HIP runtime that a launch calls. The module links no runtime: it must use
// the one that torch has loaded, whose streams it is given.
#pragma once

struct dim3;

extern "C" {
enum hipError_t : unsigned { hipSuccess };
typedef struct ihipStream_t* hipStream_t;

hipError_t hipGetDevice(int* device);
hipError_t hipSetDevice(int device);
hipError_t hipGetLastError();
const char* hipGetErrorString(hipError_t status);
hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                           decltype(sizeof 0) shared_bytes, hipStream_t stream);
}
