// Hands out consecutive, aligned parts of a workspace. Without memory, it only adds up their sizes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_fattn {

class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Arena(void* memory) : base_(reinterpret_cast<uintptr_t>(memory)) {}

  template <typename T>
  T* Take(int64_t count) {
    T* taken = reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return taken;
  }

  size_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  size_t bytes_ = 0;
};

}  // namespace jax_fattn
