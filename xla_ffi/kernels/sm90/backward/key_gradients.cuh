// A warpgroup that owns half a tile of keys. It keeps their dkey and dvalue in registers while all
// the queries of all the group's heads pass by, and hands on the gradient of the logits.
// Its logits are transposed, with a row for each key, so they feed the next product from registers.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_KEY_GRADIENTS_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_KEY_GRADIENTS_CUH_

#include "xla_ffi/kernels/sm90/backward/partials.cuh"
#include "xla_ffi/kernels/sm90/backward/visibility.cuh"

namespace jax_fattn::hopper {

template <typename T, int kHeadSize>
class KeyGradients {
  using Memory = Shared<kHeadSize>;
  using Logits = float[kQueryTile / 2];
  using Fragments = uint32_t[kQueryTile / 16][4];
  using Gradient = float[kHeadSize / 2];
  // Small heads leave registers for the keys and values, and for a second tile of logits.
  static constexpr bool kIsRoomy = kHeadSize == kPanelWidth;

 public:
  INLINE KeyGradients(const Params& p, Memory& shared, int half)
      : p_(p), shared_(shared), half_(half), at_(shared) {}

  INLINE void Run() {
    while (true) {
      at_.keys.WaitUntilFull();
      int steps = ReadAsWarp(shared_.items[at_.keys.slot()].steps);
      if (steps < 0) return;
      if constexpr (kIsRoomy) {
        Hold(key_, shared_.key[at_.keys.slot()]), Hold(value_, shared_.value[at_.keys.slot()]);
      }
      Gradient dkey = {}, dvalue = {};
      for (; steps > 0; --steps) {
        at_.queries.WaitUntilFull();
        const int coverage = ReadAsWarp(shared_.steps[at_.queries.slot()].coverage[half_]);
        if (coverage == kNothing) {
          at_.dlogits.WaitUntilEmpty();
          at_.dlogits.full().ArriveAsWarp();
        } else {
          RunStep(coverage, dkey, dvalue);
        }
        at_.dlogits.Advance();
        at_.queries.Release();
      }
      const ItemHeader item = ReadAsWarp(shared_.items[at_.keys.slot()]);
      at_.keys.Release();
      Store(dkey, p_.scale, kDKey, item);
      Store(dvalue, 1, kDValue, item);
      // Without this, the compiler takes the loop for divergent and forgoes uniform registers.
      __syncwarp();
    }
  }

 private:
  // The gradients of large heads take 128 registers, which leaves room for one float32 tile.
  INLINE void RunStep(int coverage, Gradient& dkey, Gradient& dvalue) {
    const int slot = at_.queries.slot();
    const int key_slot = Memory::kKeySlots > 1 ? at_.keys.slot() : 0;
    const Operand key = shared_.key[key_slot].From(half_ * kHalfTile);
    const Operand value = shared_.value[key_slot].From(half_ * kHalfTile);
    const Operand query = shared_.query[slot].From(0), dout = shared_.dout[slot].From(0);

    Logits logits, dprobs;
    DotProducts(logits, key, query, slot, kResidual);
    if (kIsRoomy) DotProducts(dprobs, value, dout, slot, kDelta);
    const bool is_masked = coverage != kAll;
    const uint32_t visible = is_masked ? Visible(coverage) : ~0u;
    WaitForProducts<kIsRoomy>(logits);
    if (is_masked) Hide(logits, visible, -Infinity());
    const float log2_scale = p_.scale * kLog2E;
    Fragments probs;
#pragma unroll
    for (int i = 0; i < kQueryTile / 2; i += 2) {
      probs[i / 8][i / 2 % 4] =
          Pack<T>(Exp2(logits[i] * log2_scale), Exp2(logits[i + 1] * log2_scale));
    }

    kIsRoomy ? BeginProducts() : DotProducts(dprobs, value, dout, slot, kDelta);
    AddProduct(dvalue, probs, dout);
    WaitForProducts<1>(dprobs);
    // Padding can make it infinite, and zero times that is NaN.
    if (is_masked) Hide(dprobs, visible, 0);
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
    for (int i = 0; i < kQueryTile / 16; ++i)
      Multiply<T, kByRows>(sum, weights[i], vectors.Rows(i));
    CommitProducts();
  }

  // Starts each query's column at its offset, by one more product. That reads the offsets once,
  // where every warp would load them for itself, and shared memory's bandwidth is what bounds the
  // kernel.
  INLINE void DotProducts(Logits& result, const Operand& keys, const Operand& queries, int slot,
                          OffsetKind kind) const {
    BeginProducts();
    SetFromRecords(result, SharedAddress(shared_.selectors, kind),
                   SharedAddress(shared_.offsets, slot));
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
      if constexpr (kIsRoomy) {
        Multiply<T, kByColumns>(result, kind == kResidual ? key_[i] : value_[i],
                                queries.Columns(i));
      } else {
        Multiply<T, kByColumns>(result, keys.Columns(i), queries.Columns(i));
      }
    }
    CommitProducts();
  }

  INLINE uint32_t Visible(int coverage) const {
    const Step& step = shared_.steps[at_.queries.slot()];
    uint32_t visible =
        kHasMask && coverage == kOnlyByMask ? ~0u : InsideEdges(ReadAsWarp(step.edges));
    if (coverage == kPart) return visible;
    if constexpr (kHasMask) {
      const Mask& mask = p_.mask;
      const uint32_t address = SharedAddress(shared_.masked_steps, at_.queries.slot());
      if (mask.bits.data) visible &= WithSetBits(address, mask.bits.lines > 1);
      if (mask.ranges.data || mask.blocks.data) {
        const auto place = ReadWordsAsWarp<MaskPlace>(address + sizeof(MaskedStep::bits));
        visible &= WithAllowedKeys(mask, place);
      }
      if (!p_.ids.data) return visible;
    }
    const ItemHeader& item = shared_.items[at_.keys.slot()];
    const int row = ReadAsWarp(item.row),
              first_query = ReadAsWarp(step.first_query) - row * p_.q_len;
    const int32_t* ids = p_.ids.data + row * p_.ids.stride;
    return visible & WithEqualIds(ReadAsWarp(step.edges), ids + ReadAsWarp(item.first_key),
                                  ids + p_.kv_len + first_query);
  }

  INLINE static void Hold(Fragments& fragments, const Tile<kKeyTile, kPanelWidth>& tile) {
#pragma unroll
    for (int i = 0; i < kPanelWidth / 16; ++i)
      LoadFragment(tile.FragmentAddress(FirstKeyOfWarp(), i), fragments[i]);
  }

  INLINE void HandOn(const Fragments& dlogits) {
    const auto tile = shared_.dlogits[at_.dlogits.slot()];
    at_.dlogits.WaitUntilEmpty();
#pragma unroll
    for (int i = 0; i < kQueryTile / 16; ++i)
      StoreFragment(tile.FragmentAddress(FirstKeyOfWarp(), i), dlogits[i]);
    PublishToAsyncUnits();
    at_.dlogits.full().ArriveAsWarp();
  }

  INLINE void Store(const Gradient& gradient, float factor, KeyResult result,
                    const ItemHeader& item) const {
    const KeyVectors vectors = item.partial < 0
                                   ? FinalVectors<kHeadSize>(p_, result, item)
                                   : PartialVectors<kHeadSize>(p_, result, item.partial);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int key = KeyOfLane(lower);
      uint4* vector = vectors.Of(key);
#pragma unroll
      for (int first = 0; first < kHeadSize / 8; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int element = (first + i) * 4 + 2 * lower;
          words[i] = Pack<T>(gradient[element] * factor, gradient[element + 1] * factor);
        }
        TransposeInQuad(words);
        if (key < item.keys) vector[first + Lane() % 4] = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  const Params& p_;
  Memory& shared_;
  const int half_;
  Cursors<kHeadSize> at_;
  Fragments key_, value_;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_KEY_GRADIENTS_CUH_
