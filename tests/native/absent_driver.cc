// Stands in for libcuda.so.1, whose functions cuDNN looks up even when it plans for no device.

constexpr int kSuccess = 0, kNoDevice = 100;

#define FAILS(name) \
  extern "C" int name() { return kNoDevice; }
#define SUCCEEDS(name) \
  extern "C" int name() { return kSuccess; }
#define GIVES_HANDLE(name) \
  extern "C" int name(void** handle) { return *handle = handle, kSuccess; }

// A compiled kernel is loaded as the last step of a plan.
GIVES_HANDLE(cuKernelGetFunction)
GIVES_HANDLE(cuLibraryGetKernel)
GIVES_HANDLE(cuLibraryLoadData)
SUCCEEDS(cuKernelGetAttribute)
SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuLibraryUnload)

FAILS(cuCtxGetCurrent)
FAILS(cuCtxGetLimit)
FAILS(cuCtxPopCurrent)
FAILS(cuCtxPushCurrent)
FAILS(cuDeviceGet)
FAILS(cuDeviceGetCount)
FAILS(cuDriverGetVersion)
FAILS(cuLaunchCooperativeKernel)
FAILS(cuLaunchKernel)
FAILS(cuLaunchKernelEx)
FAILS(cuLibraryLoadFromFile)
FAILS(cuLinkAddData)
FAILS(cuLinkComplete)
FAILS(cuLinkCreate)
FAILS(cuLinkDestroy)
FAILS(cuOccupancyMaxPotentialClusterSize)
FAILS(cuStreamGetCtx)

extern "C" int cuGetErrorName(int, const char** name) {
  *name = "there is no device";
  return kSuccess;
}

extern "C" int cuGetErrorString(int error, const char** text) {
  return cuGetErrorName(error, text);
}
