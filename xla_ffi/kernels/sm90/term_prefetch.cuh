// Brings a tile's terms of a score_mod to L1, a step before its logits would wait for them.
#pragma once

#include "xla_ffi/kernels/attention/mods.cuh"
#include "xla_ffi/kernels/sm90/ptx.cuh"

namespace jax_fattn {

#ifndef TERM_READS
#define TERM_READS
#endif
inline constexpr TermRead kTermReads[] = {TERM_READS{}};
inline constexpr int kTermReadCount = sizeof(kTermReads) / sizeof(TermRead) - 1;

// `prefetch.L1` does not fill L1, and ptxas drops an unused load. So each lane copies one word of a
// sector to shared memory, where nothing reads it. There is room for the first few terms.
inline constexpr int kPrefetchedTerms = 2;
using PrefetchedWords = uint32_t[kPrefetchedTerms][32];

// A warp calls this. Only the terms by diagonal and by kMoving differ from the last step's.
template <TermIndex kMoving, int kQueries, int kKeys, int kRead = 0, int kDone = 0>
INLINE void PrefetchTerms(bool does, const mod::HeadTerms& terms, int query, int key,
                          uint32_t words_address) {
  if constexpr (kRead < kTermReadCount && kDone < kPrefetchedTerms) {
    constexpr TermRead kOwn = kTermReads[kRead];
    constexpr bool kIsByDiagonal = kOwn.kind == kByDiagonal;
    constexpr bool kMoves = kIsByDiagonal || kOwn.kind == kMoving;
    if constexpr (kMoves) {
      constexpr int kSectorWords = 8;
      const int first = kIsByDiagonal       ? terms.main_diagonal + key - query - kQueries
                        : kMoving == kByKey ? key
                                            : query;
      const int count = kIsByDiagonal ? kQueries + kKeys : kMoving == kByKey ? kKeys : kQueries;
      const int own = kSectorWords * Lane();
      if (kDone == 0) CpAsyncWaitAll();  // The last step's copies have the same places.
      CpAsyncThroughL1If(does && own <= count, words_address + 4 * (32 * kDone + Lane()),
                         terms.words[kOwn.term] + first + own);
    }
    PrefetchTerms<kMoving, kQueries, kKeys, kRead + 1, kDone + kMoves>(does, terms, query, key,
                                                                       words_address);
  }
}

}  // namespace jax_fattn
