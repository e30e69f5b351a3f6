#include "xla_ffi/runtime/device.h"

#include "xla_ffi/runtime/driver.h"

namespace jax_fattn {
namespace {

int Attribute(CUdevice_attribute attribute, int device) {
  int value;
  CALL_DRIVER(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

}  // namespace

ScopedContext::ScopedContext(CUcontext context) { CALL_DRIVER(cuCtxPushCurrent, context); }

ScopedContext::ScopedContext(CUstream stream) {
  CUcontext context;
  CALL_DRIVER(cuStreamGetCtx, stream, &context);
  CALL_DRIVER(cuCtxPushCurrent, context);
}

ScopedContext::ScopedContext(int device) {
  CUcontext context;
  CALL_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  CALL_DRIVER(cuDevicePrimaryCtxRelease, device);  // XLA's own reference keeps it alive.
  CALL_DRIVER(cuCtxPushCurrent, context);
}

ScopedContext::~ScopedContext() {
  CUcontext popped;
  DRIVER(cuCtxPopCurrent)(&popped);
}

CUcontext CurrentContext() {
  CUcontext context;
  CALL_DRIVER(cuCtxGetCurrent, &context);
  return context;
}

int CurrentDevice() {
  CUdevice device;
  CALL_DRIVER(cuCtxGetDevice, &device);
  return device;
}

int DriverVersion() {
  int version;
  try {
    CALL_DRIVER(cuDriverGetVersion, &version);
  } catch (const std::runtime_error&) {
    return 0;
  }
  return version;
}

std::vector<int> ActiveDevices() {
  int count;
  CALL_DRIVER(cuDeviceGetCount, &count);
  std::vector<int> devices;
  for (int device = 0; device < count; ++device) {
    unsigned flags;
    int is_active;
    CALL_DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &is_active);
    if (is_active) devices.push_back(device);
  }
  return devices;
}

int ArchitectureOf(int device) {
  return 10 * Attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device) +
         Attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
}

DeviceSize SizeOf(int device) {
  return {Attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device),
          Attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device)};
}

int DeviceArchitecture() { return ArchitectureOf(CurrentDevice()); }

int DeviceMultiprocessors() {
  return Attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, CurrentDevice());
}

size_t DeviceMemoryBytes() {
  size_t bytes;
  CALL_DRIVER(cuDeviceTotalMem, &bytes, CurrentDevice());
  return bytes;
}

std::string DescribeDevice() {
  try {
    char name[256];
    const int driver = DriverVersion();
    CALL_DRIVER(cuDeviceGetName, name, sizeof(name), CurrentDevice());
    return std::string(name) + " (sm" + std::to_string(DeviceArchitecture()) + "), CUDA driver " +
           std::to_string(driver / 1000) + "." + std::to_string(driver % 1000 / 10);
  } catch (const std::exception& error) {
    return std::string("an unknown GPU (") + error.what() + ")";
  }
}

void ZeroBytes(void* data, size_t bytes, CUstream stream) {
  CALL_DRIVER(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(data), 0, bytes, stream);
}

void EncodeTensorMap(void* map, const void* data, int rank, const uint64_t* dims,
                     const uint64_t* strides, const uint32_t* box, bool is_swizzled) {
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CALL_DRIVER(cuTensorMapEncodeTiled, static_cast<CUtensorMap*>(map),
              CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), dims, strides, box,
              steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
              is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace jax_fattn
