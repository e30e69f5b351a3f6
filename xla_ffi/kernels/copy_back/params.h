// The argument of the kernel in kernels.cu.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

struct CopyBack {
  static constexpr const char* kName = "copy_back";
  static constexpr int kMaxCopies = 20, kThreads = 1024;  // Twelve may be gradients of terms.

  struct Copy {
    char* to;
    const char* from;
    int64_t bytes;
  } copies[kMaxCopies];
  int count;
};

}  // namespace jax_fattn
