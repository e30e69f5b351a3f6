// A warpgroup that owns half a tile of keys. It keeps their dkey and dvalue in registers while all
// the queries of all the group's heads pass by, and hands on the gradient of the logits.
// Its logits are transposed, with a row for each key, so they feed the next product from registers.
#ifndef XLA_FFI_HOPPER_KEY_GRADIENTS_CUH_
#define XLA_FFI_HOPPER_KEY_GRADIENTS_CUH_

#include "xla_ffi/hopper/shared.cuh"

namespace jax_fattn::hopper {

// Afterwards lane c of each four has word c of all four, in the order of the lanes.
INLINE void TransposeInQuad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = Lane() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t got = __shfl_xor_sync(~0u, is_upper ? words[low] : words[low + bit], bit);
      words[low] = is_upper ? got : words[low];
      words[low + bit] = is_upper ? words[low + bit] : got;
    }
  }
}

template <typename T, int kHeadSize>
class KeyGradients {
  using Memory = Shared<kHeadSize>;
  using Logits = float[kQueryTile / 2];
  using Fragments = uint32_t[kQueryTile / 16][4];
  using Gradient = float[kHeadSize / 2];

 public:
  INLINE KeyGradients(const Params& p, Memory& shared, int half)
      : p_(p),
        shared_(shared),
        half_(half),
        keys_(shared.key_ring),
        queries_(shared.query_ring),
        dlogits_(shared.dlogits_ring) {}

  INLINE void Run() {
    while (true) {
      keys_.WaitUntilFull();
      int steps = ReadAsWarp(shared_.items[keys_.slot()].steps);
      if (steps < 0) return;
      Gradient dkey = {}, dvalue = {};
      for (; steps > 0; --steps) {
        queries_.WaitUntilFull();
        const int coverage = ReadAsWarp(shared_.steps[queries_.slot()].coverage[half_]);
        if (coverage == kNothing) {
          dlogits_.WaitUntilEmpty();
          dlogits_.full().ArriveAsWarp();
        } else {
          RunStep(coverage == kPart, dkey, dvalue);
        }
        dlogits_.Advance();
        queries_.Release();
      }
      const ItemHeader item = ReadAsWarp(shared_.items[keys_.slot()]);
      keys_.Release();
      Store(dkey, p_.scale, p_.dkey, item);
      Store(dvalue, 1, p_.dvalue, item);
    }
  }

 private:
  // The gradients take 128 registers, so only one float32 tile of logits exists at a time.
  INLINE void RunStep(bool is_masked, Gradient& dkey, Gradient& dvalue) {
    const int slot = Uniform(queries_.slot());
    const int key_slot = Memory::kKeySlots > 1 ? Uniform(keys_.slot()) : 0;
    const Operand key = shared_.key[key_slot].From(half_ * kHalfTile);
    const Operand value = shared_.value[key_slot].From(half_ * kHalfTile);
    const Operand query = shared_.query[slot].From(0), dout = shared_.dout[slot].From(0);

    Logits logits;
    DotProducts(logits, key, query, slot, kResidual);
    WaitForProducts<0>(logits);
    if (is_masked) Hide(logits, -INFINITY);
    const float log2_scale = p_.scale * static_cast<float>(M_LOG2E);
    Fragments probs;
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; i += 2) {
      probs[i / 8][i / 2 % 4] =
          Pack<T>(Exp2(logits[i] * log2_scale), Exp2(logits[i + 1] * log2_scale));
    }

    Logits dprobs;
    DotProducts(dprobs, value, dout, slot, kDelta);
    AddProduct(dvalue, probs, dout);
    WaitForProducts<1>(dprobs);
    if (is_masked) Hide(dprobs, 0);  // Padding can make it infinite, and zero times that is NaN.
    Fragments dlogits;
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; i += 2) {
      const float2 pair = Unpack<T>(probs[i / 8][i / 2 % 4]);
      dlogits[i / 8][i / 2 % 4] = Pack<T>(pair.x * dprobs[i], pair.y * dprobs[i + 1]);
    }

    BeginProducts();
    AddProduct(dkey, dlogits, query);
    HandOn(dlogits);
    WaitForProducts<0>(dkey, dvalue);
  }

  INLINE static void AddProduct(Gradient& sum, const Fragments& weights, const Operand& vectors) {
#pragma unroll
    for (int i = 0; i < kQueryTile / 16; ++i) Accumulate<T>(sum, weights[i], vectors.Rows(i));
    CommitProducts();
  }

  // Starts each query's column at its offset, by one more product. That reads the offsets once,
  // where every warp would load them for itself, and shared memory's bandwidth is what bounds the
  // kernel.
  INLINE void DotProducts(Logits& result, const Operand& keys, const Operand& queries, int slot,
                          OffsetKind kind) const {
    BeginProducts();
    SetFromRecords(result, shared_.selectors[kind], shared_.offsets[slot]);
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
      Multiply<T, false>(result, keys.Columns(i), queries.Columns(i), /*is_first=*/false);
    }
    CommitProducts();
  }

  // The two warpgroups' eight warps have sixteen keys each.
  INLINE static int FirstKeyOfWarp() { return threadIdx.x / 32 % 8 * 16; }

  INLINE void Hide(Logits& logits, float hidden) const {
    const Edges edges = ReadAsWarp(shared_.steps[queries_.slot()].edges);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int key = FirstKeyOfWarp() + Lane() / 4 + 8 * lower, column = Lane() % 4 * 2;
      const int first = key - edges.highest - column;
      const int last = key < edges.keys ? min(key - edges.lowest, edges.queries - 1) - column : -1;
#pragma unroll
      for (int j = 0; j < kQueryTile / 4; ++j) {
        const int query = j / 2 * 8 + j % 2;
        if (query < first || query > last) logits[j / 2 * 4 + 2 * lower + j % 2] = hidden;
      }
    }
  }

  INLINE void HandOn(const Fragments& dlogits) {
    const uint32_t row =
        SharedAddress(shared_.dlogits[dlogits_.slot()].panels[0][FirstKeyOfWarp() + Lane() % 16]);
    const uint32_t swizzled = row + (Lane() / 16 ^ Lane() % 8) * 16;
    dlogits_.WaitUntilEmpty();
#pragma unroll
    for (int i = 0; i < kQueryTile / 16; ++i) StoreFragment(swizzled ^ i * 32, dlogits[i]);
    PublishToAsyncUnits();
    dlogits_.full().ArriveAsWarp();
  }

  INLINE void Store(const Gradient& gradient, float factor, void* result,
                    const ItemHeader& item) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int key = FirstKeyOfWarp() + Lane() / 4 + 8 * lower;
      uint4* vector =
          static_cast<uint4*>(result) + (item.first_vector + key * p_.kv_heads) * (kHeadSize / 8);
#pragma unroll
      for (int first = 0; first < kHeadSize / 8; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int element = (first + i) * 4 + 2 * lower;
          words[i] = Pack<T>(gradient[element] * factor, gradient[element + 1] * factor);
        }
        TransposeInQuad(words);
        if (key < item.stored_keys)
          vector[first + Lane() % 4] = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  const Params& p_;
  Memory& shared_;
  const int half_;
  Cursor<Memory::kKeySlots> keys_;
  Cursor<Memory::kQuerySlots> queries_;
  Cursor<Memory::kDLogitsSlots> dlogits_;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_KEY_GRADIENTS_CUH_
