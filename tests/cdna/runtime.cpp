// Stands in for the HIP runtime. It has two devices, and hands each launch to runtime.py.
#include <cstddef>
#include <cstdint>
#include <map>

struct Dim3 {
  uint32_t x, y, z;
};

struct Launch {
  const char* name;
  Dim3 grid, block;
  size_t shared_bytes;
  void* stream;
  void** arguments;
  int device;
};

namespace {

constexpr int kSuccess = 0, kInvalidDevice = 101, kLaunchFailure = 719;
constexpr int kDevices = 2;

std::map<const void*, const char*> names;  // by the address of the host's stub
Launch configured;
int current_device, last_error;

int report(int status) { return status == kSuccess ? status : last_error = status; }

}  // namespace

extern "C" {

bool (*execute)(const Launch*);

const void* __hipRegisterFatBinary(const void* const* wrapper) { return wrapper[1]; }
void __hipUnregisterFatBinary(const void*) {}
void __hipRegisterVar(...) {}

void __hipRegisterFunction(const void*, const void* stub, const char* name, ...) {
  names[stub] = name;
}

int __hipPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, void* stream) {
  configured = {.grid = grid, .block = block, .shared_bytes = shared_bytes, .stream = stream};
  return kSuccess;
}

int __hipPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, void** stream) {
  *grid = configured.grid;
  *block = configured.block;
  *shared_bytes = configured.shared_bytes;
  *stream = configured.stream;
  return kSuccess;
}

int hipLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes,
                    void* stream) {
  const Launch launch{names.at(stub), grid, block, shared_bytes, stream, arguments, current_device};
  return report(execute(&launch) ? kSuccess : kLaunchFailure);
}

int hipFuncSetAttribute(const void*, int, int) { return kSuccess; }

int hipGetDevice(int* device) {
  *device = current_device;
  return kSuccess;
}

int hipSetDevice(int device) {
  if (device < 0 || device >= kDevices) return report(kInvalidDevice);
  current_device = device;
  return kSuccess;
}

int hipGetLastError() {
  const int status = last_error;
  last_error = kSuccess;
  return status;
}

const char* hipGetErrorString(int status) {
  return status == kInvalidDevice ? "invalid device ordinal" : "the emulator stopped the kernel";
}
}
