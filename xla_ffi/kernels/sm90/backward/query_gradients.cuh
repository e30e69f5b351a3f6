// The warpgroup that multiplies the gradient of the logits by the keys, and adds that to dquery.
// With it, the other two never wait for each other, and one of the three keeps the tensor cores
// busy.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_QUERY_GRADIENTS_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_QUERY_GRADIENTS_CUH_

#include "xla_ffi/kernels/sm90/backward/query_sum.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

namespace jax_fattn::hopper {

template <typename T, int kHeadSize>
class QueryGradients {
  using Memory = Shared<kHeadSize>;
  using Panel = float[kPanelWidth / 2];
  static constexpr int kPanels = kHeadSize / kPanelWidth;

 public:
  INLINE QueryGradients(const Params& p, Memory& shared) : p_(p), shared_(shared), at_(shared) {}

  INLINE void Run() {
    while (true) {
      at_.keys.WaitUntilFull();
      int steps = ReadAsWarp(shared_.items[at_.keys.slot()].steps);
      if (steps < 0) return;
      if (steps == 0) at_.keys.Release();
      for (; steps > 0; --steps) RunStep(/*is_last=*/steps == 1);
    }
  }

 private:
  INLINE void RunStep(bool is_last) {
    at_.queries.WaitUntilFull();
    const Step& step = shared_.steps[at_.queries.slot()];
    // Some query of every step sees one half or the other.
    const bool has_first = ReadAsWarp(step.coverage[0]), has_second = ReadAsWarp(step.coverage[1]);
    const int query = threadIdx.x / 32 % 4 * 16 + Lane() / 4,
              queries_left = ReadAsWarp(step.edges.queries) - query;
    const QuerySum<kHeadSize> sum(p_, ReadAsWarp(step.first_query) + query, ReadAsWarp(step.head),
                                  Lane() % 4);
    at_.queries.Release();

    at_.dlogits.WaitUntilFull();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Panel dquery;
      if (has_first && has_second) {
        Product<kKeyTile>(dquery, 0, panel);
      } else {
        Product<kHalfTile>(dquery, has_first ? 0 : kHalfTile, panel);
      }
      if (panel == kPanels - 1) {
        at_.dlogits.Release();
        if (is_last) at_.keys.Release();
      }
      Add(dquery, panel, sum, queries_left);
    }
  }

  template <int kKeys>
  INLINE void Product(Panel& dquery, int first_key, int panel) const {
    const Operand dlogits = shared_.dlogits[at_.dlogits.slot()].From(first_key);
    const Operand key = shared_.key[at_.keys.slot()].From(first_key, panel);
    BeginProducts();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i)
      Multiply<T, kByRows>(dquery, dlogits.Rows(i), key.Rows(i), /*adds=*/i > 0);
    CommitProducts();
    WaitForProducts<0>(dquery);
  }

  // Adding from registers beats a bulk reduction, which would pass through shared memory twice.
  INLINE static void Add(const Panel& dquery, int panel, const QuerySum<kHeadSize>& sum,
                         int queries_left) {
    constexpr int kChunks = kPanelWidth / kChunkWidth;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if (queries_left <= 8 * lower) break;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const float* x = &dquery[i * 8 + 2 * lower];
        AddFour(sum.Chunk(panel * kChunks + i, /*pairs_on=*/4 * lower), x[0], x[1], x[4], x[5]);
      }
    }
  }

  const Params& p_;
  Memory& shared_;
  Cursors<kHeadSize> at_;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_QUERY_GRADIENTS_CUH_
