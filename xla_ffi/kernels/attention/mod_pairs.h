// A user's score_mod and mask_mod at one pair of query and key. Their macros are written by
// jax_fattn/_engines/native/mod_source.py. Whoever includes this has defined mod_math.cuh's names.
#pragma once

#include "xla_ffi/kernels/attention/mods.h"

namespace jax_fattn::mod {

#ifndef TERM_SUMS
#define TERM_SUMS
#endif
inline constexpr TermSum kSums[] = {TERM_SUMS{}};
inline constexpr int kSumCount = sizeof(kSums) / sizeof(TermSum) - 1;

struct Modded {
  float value, derivative = 1;
  float core, factor;  // With SCORE_MOD_HAS_FACTOR their product is the value.
  // All the pairs of a head share a factor.
  float weights[kSumCount + 1], weight_factors[kSumCount + 1];
  int32_t places[kSumCount + 1];
};

// One head's words of each term. The compiler keeps only those that the function has.
struct HeadTerms {
  HeadTerms() = default;
  HeadTerms(const ModParams& p, int row, int head) : main_diagonal(p.main_diagonal) {
    UNROLLED
    for (int i = 0; i < ModParams::kMostTerms; ++i) words[i] = p.terms[i].Of(row, head);
  }

  const uint32_t* words[ModParams::kMostTerms];
  int main_diagonal;
};

// A pair that lies some queries and keys after a lane's first, which the compiler knows. That
// first key is a multiple of kKeyWords, and the query of kQueryWords.
template <int kKeyWords = 1, int kQueryWords = 1>
struct Pair {
  HeadTerms terms;
  int first_query, first_key, queries, keys;

  int query() const { return first_query + queries; }
  int key() const { return first_key + keys; }
  int diagonal() const {
    return (terms.main_diagonal + first_key - first_query) + (keys - queries);
  }

  uint32_t OfHead(int term) const { return WordOf<1>(terms.words[term], 0); }
  uint32_t OfQuery(int term) const {
    return WordOf<kQueryWords>(terms.words[term] + first_query, queries);
  }
  uint32_t OfKey(int term) const { return WordOf<kKeyWords>(terms.words[term] + first_key, keys); }
  // A pair that hangs over the end of a row may have any place.
  uint32_t OfEntry(int term, uint32_t place, uint32_t last) const {
    return WordOf<1>(terms.words[term] + Lesser(place, last), 0);
  }
  uint32_t OfDiagonal(int term) const {
    return WordOf<1>(terms.words[term] + (terms.main_diagonal + first_key - first_query),
                     keys - queries);
  }

  // `index` has so many times the query's and the key's in it. This converts it only for the
  // lane's first pair.
  float AsFloat(uint32_t index, int of_query, int of_key) const {
    const int later = of_query * queries + of_key * keys;
    return float(int32_t(index - later)) + later;
  }
};

// The logit is `unscaled` times `factor`.
template <typename At>
INLINE Modded ScoreAt(const At& at, float unscaled, float factor = 1) {
  Modded out{unscaled * factor};
  UNROLLED
  for (float& x : out.weight_factors) x = 1;
#ifdef SCORE_MOD
  SCORE_MOD
#endif
  return out;
}

template <typename At>
INLINE bool IsShownAt(const At& at) {
#ifdef MASK_MOD
  MASK_MOD
#else
  return true;
#endif
}

}  // namespace jax_fattn::mod
