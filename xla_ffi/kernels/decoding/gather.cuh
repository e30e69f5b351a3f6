// Finds an item's keys in the pool, and copies their words.
#pragma once

#include "xla_ffi/kernels/common/mma.cuh"
#include "xla_ffi/kernels/decoding/item.cuh"

namespace jax_fattn::decoding {

// It takes a load to find a key, which a caller starts early. Keys count as the item's first does.
class Lookup {
 public:
  INLINE Lookup(const Params& p, const Item& item)
      : p_(p), item_(item), end_(kIsMasked || p.table.data ? item.first_key + item.keys : 0) {
#if ASKS_MASK
    entries_ = item.list;
#else
    entries_ = p.table.data + item.sequence * p.table.stride;
#endif
  }

  // Gives the key's page, or its octet.
  INLINE int EntryOf(int key) const {
    return kIsMasked ? LoadIf(key < end_, entries_ + key / kOctet, 0)
                     : LoadIf(key < end_, entries_ + p_.page_size.Quotient(key), item_.sequence);
  }

  // No entry can lead outside the pool. A key that the mask hides gets -1. Under a mask, it must be
  // the lane's own of 32.
  INLINE int TokenOf(int key, int entry) const {
    const int page = min(max(entry, 0), p_.pages - 1);
    if (!kIsMasked) return page * p_.page_size.value + p_.page_size.Remainder(key);
    const int token = item_.row * p_.page_size.value + FirstKeyOf(entry) + Lane() % kOctet;
    return entry >> Lane() % kOctet & 1 ? token : -1;
  }

 private:
  const Params& p_;
  const Item& item_;
  const int32_t* entries_;
  const int end_;
};

// Copies the `word`-th 16 bytes of a vector of kBytes, in pieces as large as its alignment allows.
// `later` is the part of the word's number that all lanes share.
template <int kBytes, int kLanes>
INLINE void CopyWord(uint32_t to, const char* from, int later, int word, bool exists,
                     uint64_t policy) {
  constexpr int kPiece = kBytes % 16 == 0 ? 16 : kBytes % 8 == 0 ? 8 : 4;
  static_assert(kBytes % kPiece == 0);
#pragma unroll
  for (int byte = 0; byte < 16; byte += kPiece) {
    const bool is_inside =
        exists && (16 * (later + kLanes) <= kBytes || 16 * (later + word) + byte < kBytes);
    kPiece == 16 ? CpAsyncWord(to, from, is_inside, policy)
                 : CpAsyncIf<kPiece>(is_inside, to + byte, from + byte);
  }
}

}  // namespace jax_fattn::decoding
