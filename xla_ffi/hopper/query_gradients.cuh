// The warpgroup that multiplies the gradient of the logits by the keys, and adds that to dquery.
// With it, the other two never wait for each other, and one of the three keeps the tensor cores
// busy.
#ifndef XLA_FFI_HOPPER_QUERY_GRADIENTS_CUH_
#define XLA_FFI_HOPPER_QUERY_GRADIENTS_CUH_

#include "xla_ffi/hopper/shared.cuh"

namespace jax_fattn::hopper {

template <typename T, int kHeadSize>
class QueryGradients {
  using Memory = Shared<kHeadSize>;
  using Panel = float[kPanelWidth / 2];
  static constexpr int kPanels = kHeadSize / kPanelWidth;

 public:
  INLINE QueryGradients(const Params& p, Memory& shared)
      : p_(p),
        shared_(shared),
        keys_(shared.key_ring),
        queries_(shared.query_ring),
        dlogits_(shared.dlogits_ring) {}

  INLINE void Run() {
    while (true) {
      keys_.WaitUntilFull();
      int steps = ReadAsWarp(shared_.items[keys_.slot()].steps);
      if (steps < 0) return;
      if (steps == 0) keys_.Release();
      for (; steps > 0; --steps) RunStep(/*is_last=*/steps == 1);
    }
  }

 private:
  INLINE void RunStep(bool is_last) {
    queries_.WaitUntilFull();
    const Step& step = shared_.steps[queries_.slot()];
    // Some query of every step sees one half or the other.
    const bool has_first = ReadAsWarp(step.coverage[0]), has_second = ReadAsWarp(step.coverage[1]);
    const int query = threadIdx.x / 32 % 4 * 16 + Lane() / 4,
              queries_left = ReadAsWarp(step.edges.queries) - query;
    float* sum = ReadAsWarp(step.dquery_sum) + query * kChunkWidth + Lane() % 4 * 4;
    queries_.Release();

    dlogits_.WaitUntilFull();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Panel dquery;
      if (has_first && has_second) {
        Product<kKeyTile>(dquery, 0, panel);
      } else {
        Product<kHalfTile>(dquery, has_first ? 0 : kHalfTile, panel);
      }
      if (panel == kPanels - 1) {
        dlogits_.Release();
        if (is_last) keys_.Release();
      }
      Add(dquery, sum, queries_left);
    }
  }

  template <int kKeys>
  INLINE void Product(Panel& dquery, int first_key, int panel) const {
    const Operand dlogits = shared_.dlogits[dlogits_.slot()].From(first_key);
    const Operand key = shared_.key[keys_.slot()].From(first_key, panel);
    BeginProducts();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i)
      Multiply<T, true>(dquery, dlogits.Rows(i), key.Rows(i), i == 0);
    CommitProducts();
    WaitForProducts<0>(dquery);
  }

  // A lane's four features of a chunk stay together; the last pass puts them in order.
  // Adding from registers beats a bulk reduction, which would pass through shared memory twice.
  INLINE void Add(const Panel& dquery, float*& sum, int queries_left) const {
#pragma unroll
    for (int chunk = 0; chunk < kPanelWidth / kChunkWidth; ++chunk) {
      const float* x = &dquery[chunk * 8];
      AddFourIf(queries_left > 0, sum, x[0], x[1], x[4], x[5]);
      AddFourIf(queries_left > 8, sum + 8 * kChunkWidth, x[2], x[3], x[6], x[7]);
      sum += int64_t{kChunkWidth} * p_.q_len;
    }
  }

  const Params& p_;
  Memory& shared_;
  Cursor<Memory::kKeySlots> keys_;
  Cursor<Memory::kQuerySlots> queries_;
  Cursor<Memory::kDLogitsSlots> dlogits_;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_QUERY_GRADIENTS_CUH_
