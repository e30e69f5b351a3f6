// Stands in for the driver or for NVRTC, as far as telling its VERSION.

extern "C" int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }

extern "C" int nvrtcVersion(int* major, int* minor) {
  return *major = VERSION / 1000, *minor = VERSION % 1000 / 10, 0;
}
