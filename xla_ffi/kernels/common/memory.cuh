// Loads and stores in PTX, which every GPU from sm80 on has.
#pragma once

#include "xla_ffi/kernels/common/floats.cuh"
#include "xla_ffi/kernels/common/warp.cuh"

namespace jax_fattn {

INLINE uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// NVRTC 13.0 indexes shared memory in 64 bits, which costs a main loop registers. So whatever
// depends on a stage is held as a 32-bit address rather than as a pointer.
template <typename T, int kCount>
INLINE uint32_t SharedAddress(const T (&array)[kCount], int index) {
  return SharedAddress(array) + index * static_cast<int>(sizeof(T));
}

// The compiler would put off a plain load until its value is needed.
INLINE float LoadNow(const float* global) {
  float value;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(value) : "l"(global));
  return value;
}

INLINE int LoadIf(bool condition, const int32_t* global, int otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.nc.b32 %0, [%2]; }"
               : "+r"(otherwise)
               : "r"(int{condition}), "l"(global));
  return otherwise;
}

// Loads one, two or four words that no kernel is writing, or gives zeros.
template <int kWords>
INLINE void LoadIf(bool condition, const void* global, uint32_t (&x)[kWords]) {
  if constexpr (kWords == 1) {
    x[0] = LoadIf(condition, static_cast<const int32_t*>(global), 0);
  } else if constexpr (kWords == 2) {
    x[0] = x[1] = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.v2.b32 {%0, %1}, [%3]; }"
                 : "+r"(x[0]), "+r"(x[1])
                 : "r"(int{condition}), "l"(global));
  } else {
    x[0] = x[1] = x[2] = x[3] = 0;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%5]; }"
        : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3])
        : "r"(int{condition}), "l"(global));
  }
}

// Loads 16 bytes, or gives zeros. The caches need not keep it.
INLINE float4 LoadOnceIf(bool condition, const float4* global) {
  float4 x = {};
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.cs.v4.f32 {%0, %1, %2, %3}, [%5]; }"
      : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)
      : "r"(int{condition}), "l"(global)
      : "memory");
  return x;
}

INLINE int LoadInteger(uint32_t shared) {
  int x;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(shared) : "memory");
  return x;
}

INLINE int LoadIntegerIf(bool condition, uint32_t shared) {
  int x = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.shared.b32 %0, [%2]; }"
               : "+r"(x)
               : "r"(int{condition}), "r"(shared));
  return x;
}

// Reads shared memory through lane 0, which is also the lane that later frees the stage for the
// warp. A branch in place of the predicate makes ptxas take the loops around it for divergent.
template <typename Value>
INLINE Value ReadWordsAsWarp(uint32_t address) {
  int words[sizeof(Value) / 4] = {};
#pragma unroll
  for (unsigned i = 0; i < sizeof(Value) / 4; ++i) {
    asm volatile("{ .reg .pred first; setp.eq.u32 first, %2, 0; @first ld.shared.b32 %0, [%1]; }"
                 : "+r"(words[i])
                 : "r"(address + 4 * i), "r"(Lane()));
    words[i] = Uniform(words[i]);
  }
  Value value;
  memcpy(&value, words, sizeof(value));
  return value;
}

template <typename Value>
INLINE Value ReadAsWarp(const Value& shared) {
  return ReadWordsAsWarp<Value>(SharedAddress(&shared));
}

INLINE void StoreInteger(uint32_t shared, int x) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(shared), "r"(x) : "memory");
}

INLINE void LoadWord(uint32_t shared, uint32_t (&x)[4]) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(shared)
               : "memory");
}

INLINE void LoadWord(uint32_t shared, uint32_t (&x)[2]) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(x[0]), "=r"(x[1])
               : "r"(shared)
               : "memory");
}

INLINE void StoreWord(uint32_t shared, const uint32_t (&x)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(shared), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}

// What is streamed is the first to leave the caches.
template <bool kIsStreamed = false>
INLINE void StoreIf(bool condition, uint4* global, const uint32_t (&words)[4]) {
#define STORE(hint)                                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global" hint  \
               ".v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{condition}), \
               "l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]))
  if constexpr (kIsStreamed) {
    STORE(".cs");
  } else {
    STORE("");
  }
#undef STORE
}

INLINE void StoreIf(bool condition, float2* global, float2 pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
                   int{condition}),
               "l"(global), "f"(pair.x), "f"(pair.y));
}

INLINE void StoreIf(bool condition, uint2* global, uint2 words) {
  StoreIf(condition, reinterpret_cast<float2*>(global),
          {__uint_as_float(words.x), __uint_as_float(words.y)});
}

INLINE void StoreIf(bool condition, float* global, float value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int{condition}),
      "l"(global), "f"(value));
}

INLINE void RedAdd(float* global, float x) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(global), "f"(x));
}

// Loads a fragment from shared memory.
INLINE void Ldmatrix(uint32_t address, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Loads a fragment with each quarter transposed.
INLINE void LdmatrixTrans(uint32_t address, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

}  // namespace jax_fattn
