// A user's functions for the stand-in, compiled from the macros that the kernels get.
#include "tests/native/host_mod.h"

#include "tests/native/host_floats.h"
#include "xla_ffi/kernels/attention/mod_integers.h"

#undef INLINE
#define INLINE inline

namespace jax_fattn {

using Bin = unsigned long long;
inline Bin atomicAdd(Bin* to, Bin x) { return (*to += x) - x; }
inline void atomicOr(Bin* to, Bin x) { *to |= x; }

// These stand for mod_math.cuh, and for what only CUDA has.
namespace mod {

inline float __uint_as_float(uint32_t bits) { return BitCast<float>(bits); }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int __clz(uint32_t x) { return x ? __builtin_clz(x) : 32; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float Greater(float a, float b) { return a != a || a > b ? a : b; }
inline float Lesser(float a, float b) { return a != a || a < b ? a : b; }
inline float QuickExp(float x) { return std::exp(x); }
inline float QuickLog(float x) { return std::log(x); }
inline float QuickLog1p(float x) { return std::log1p(x); }
inline float QuickTanh(float x) { return std::tanh(x); }
inline float Reciprocal(float x) { return 1 / x; }

template <typename T>
float Rounded(float x) {
  return Unpack<T>(Pack<T>(x, x)).x;
}

template <int>
uint32_t WordOf(const uint32_t* words, int index) {
  return words[index];
}

}  // namespace mod
}  // namespace jax_fattn

#include "xla_ffi/kernels/attention/exact_sum.h"
#include "xla_ffi/kernels/attention/mod_pairs.h"

namespace jax_fattn {
namespace {

mod::Pair<> PairAt(const ModParams& p, const HostPair& x) {
  return {{p, x.row, x.head}, x.query, x.key, 0, 0};
}

float Score(const ScoreParams& p, const HostPair& pair, float logit, float& derivative) {
#if SCORE_MOD_ADDS
  return derivative = 1, logit + mod::ScoreAt(PairAt(p.mod, pair), 0).value;
#else
  const mod::Modded modded = mod::ScoreAt(PairAt(p.mod, pair), logit);
  return derivative = modded.derivative, modded.value;
#endif
}

bool IsShown(const ModParams& p, const HostPair& pair) { return mod::IsShownAt(PairAt(p, pair)); }

void AddToGradients(const ScoreParams& p, const HostPair& pair, float logit, float ds,
                    bool is_exact) {
  const auto at = PairAt(p.mod, pair);
  const mod::Modded modded = mod::ScoreAt(at, logit);
  for (int i = 0; i < mod::kSumCount; ++i) {
    const int places[] = {pair.query, pair.key,
                          pair.key % (is_exact ? kExactHeadSlots : kHeadSlots), at.diagonal(),
                          modded.places[i]};
    uint32_t* const sums = p.mod_gradients[mod::kSums[i].term].Of(pair.row, pair.head);
    const int place = places[mod::kSums[i].kind];
    const float x = ds * modded.weights[i] * modded.weight_factors[i];
    is_exact ? AddExactly(sums, place, BitCast<uint32_t>(x))
             : void(reinterpret_cast<float*>(sums)[place] += x);
  }
}

float Tangent(const ScoreParams& p, const HostPair& pair, float logit) {
  const mod::Modded modded = mod::ScoreAt(PairAt(p.mod, pair), logit);
  return mod::kSumCount ? modded.weights[0] * modded.weight_factors[0] : 0;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const HostMods host_mods{Score, IsShown, AddToGradients,
                                                                   Tangent};

}  // namespace jax_fattn
