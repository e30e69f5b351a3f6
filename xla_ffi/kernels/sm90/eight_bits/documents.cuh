// Which keys of a row count, and which of them belong together.
#pragma once

#include "xla_ffi/kernels/common/warp.cuh"
#include "xla_ffi/kernels/sm90/eight_bits/params.h"

namespace jax_fattn::hopper::eight_bits {

class Row {
 public:
  INLINE Row(const Params& p, int row) : p_(p), row_(row) {
    queries_ = p.sequences.Get(row, 0, kQuerySide).length;
    const int keys = p.sequences.Get(row, 0, kKeySide).length;
    const Edges edges = p.sequences.EdgesOf(row, queries_, keys);
    keys_ = {max(edges.KeysOf(0).begin, 0),
             queries_ ? min(edges.KeysOf(queries_ - 1).end, keys) : 0};
  }

  // The lengths and the band hide all others from every query.
  INLINE Range keys() const { return keys_; }

  INLINE int queries() const { return queries_; }

  // Without ids, a row is one document. A token that takes no part has a negative id.
  INLINE int IdOf(int side, int token) const {
    const Range live = side == kKeySide ? keys_ : Range{0, queries_};
    if (token < live.begin || token >= live.end) return -1;
    if (const auto [seen, stride] = p_.seen_keys;
        side == kKeySide && seen && !__ldg(seen + row_ * stride + token))
      return -1;
    const int place = side == kKeySide ? token : p_.kv_len + token;
    return p_.ids.data ? __ldg(p_.ids.data + row_ * p_.ids.stride + place) : 0;
  }

  // Every key does this before any document is looked up.
  INLINE void Enter(int key) const {
    const int id = IdOf(kKeySide, key);
    if (id < 0 || (IdOf(kKeySide, key - 1) == id && IdOf(kKeySide, key + 1) == id)) return;
    Document* const own = Probe(id, [&](uint32_t& held) { return atomicCAS(&held, 0, id + 1u); });
    atomicMax(&own->keys_from_first, p_.kv_len - key), atomicMax(&own->end, key + 1);
  }

  // It runs from the first key with this id to the last, and is empty if there is none.
  INLINE Range KeysWith(int id) const {
    if (!p_.ids.data) return keys_;
    const Document own = *Probe(id, [](uint32_t& held) { return held; });
    return {p_.kv_len - own.keys_from_first, own.end};
  }

  INLINE char* FrameOf(Range document, int kv_head) const {
    const int64_t place = p_.ids.data ? int64_t{row_} * p_.kv_len + document.begin : row_;
    return p_.frames + (place * p_.kv_heads + kv_head) * (kFrameBytesPerFeature * HEAD_SIZE);
  }

 private:
  // The table stays half empty.
  template <typename Read>
  INLINE Document* Probe(int id, const Read& read) const {
    const uint32_t buckets = p_.Buckets();
    Document* const table = p_.documents + int64_t{row_} * buckets;
    for (uint32_t at = __umulhi(id * 0x9e3779b1u, buckets);; at = at + 1 == buckets ? 0 : at + 1) {
      const uint32_t held = read(table[at].id_plus_one);
      if (held == 0 || held == id + 1u) return table + at;
    }
  }

  const Params& p_;
  const int row_;
  int queries_;
  Range keys_;
};

// The keys of one key/value head that a block of threads quantizes.
struct KeyBlock {
  INLINE KeyBlock(const Params& p, uint32_t index)
      : kv_head(index % p.kv_heads),
        number(index / p.kv_heads % p.KeyBlocks()),
        row(index / p.kv_heads / p.KeyBlocks()) {}

  INLINE int first() const { return number * kBlockKeys; }
  INLINE bool Meets(Range keys) const {
    return first() < keys.end && first() + kBlockKeys > keys.begin;
  }
  INLINE int64_t Line(const Params& p) const { return int64_t{row} * p.kv_heads + kv_head; }
  INLINE ScaleRecord& RecordOf(const Params& p, int key) const {
    return p.records[Line(p) * p.Records() + (first() + key) / kRecordKeys];
  }

  // Whether its keys lie in several documents. A whole warp asks.
  INLINE bool IsMixed(const Params& p, const Row& own) const {
    if (!p.ids.data) return false;
    uint32_t least = ~0u;
    int greatest = -1;
#pragma unroll
    for (int key = Lane(); key < kBlockKeys; key += 32) {
      const int id = own.IdOf(kKeySide, first() + key);
      least = min(least, uint32_t(id)), greatest = max(greatest, id);
    }
    return int(__reduce_min_sync(~0u, least)) < __reduce_max_sync(~0u, greatest);
  }

  const int kv_head, number, row;
};

}  // namespace jax_fattn::hopper::eight_bits
