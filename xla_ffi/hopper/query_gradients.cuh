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
      int steps = Uniform(shared_.items[keys_.slot()].steps);
      if (steps < 0) break;
      if (steps == 0) keys_.Release();
      for (; steps > 0; --steps) RunStep(/*is_last=*/steps == 1);
    }
    WaitForBulkReads<0>();
  }

 private:
  INLINE void RunStep(bool is_last) {
    queries_.WaitUntilFull();
    const Step& step = shared_.steps[queries_.slot()];
    // Some query of every step sees one half or the other.
    const bool has_first = Uniform(step.coverage[0]), has_second = Uniform(step.coverage[1]);
    const int queries = Uniform(step.queries);
    float* sum = step.dquery_sum;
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
      Add(dquery, sum + panel * int64_t{kPanelWidth} * p_.q_len, queries);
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
  INLINE void Add(const Panel& dquery, float* sum, int queries) {
    const int first_query = Uniform(threadIdx.x / 32 % 4 * 16);
    const int64_t chunk_stride = int64_t{kChunkWidth} * p_.q_len;
#if DEV_BULK
    auto& staged = shared_.dquery[buffer_ ^= 1];
    WaitForBulkReads<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPanelWidth / 8; ++i) {
      const float* x = &dquery[i / 2 * 8 + i % 2 * 2];
      reinterpret_cast<float4*>(staged[i / 2][first_query + i % 2 * 8])[Lane()] = {x[0], x[1], x[4],
                                                                                   x[5]};
    }
    PublishToAsyncUnits();
    __syncwarp();
    const int bytes = min(queries - first_query, 16) * kChunkWidth * sizeof(float);
    if (IsElectedLane() && bytes > 0) {
#pragma unroll
      for (int chunk = 0; chunk < Memory::kChunksPerPanel; ++chunk) {
        BulkAdd(sum + chunk * chunk_stride + first_query * kChunkWidth, staged[chunk][first_query],
                bytes);
      }
    }
    CommitBulkAdds();
#else
#pragma unroll
    for (int i = 0; i < kPanelWidth / 8; ++i) {
      const float* x = &dquery[i / 2 * 8 + i % 2 * 2];
      const int query = first_query + i % 2 * 8;
      if (query + Lane() / 4 < queries)
        AddFour(sum + i / 2 * chunk_stride + query * kChunkWidth + Lane() * 4, x[0], x[1], x[4],
                x[5]);
    }
#endif
  }

  const Params& p_;
  Memory& shared_;
  Cursor<Memory::kKeySlots> keys_;
  Cursor<Memory::kQuerySlots> queries_;
  Cursor<Memory::kDLogitsSlots> dlogits_;
  int buffer_ = 0;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_QUERY_GRADIENTS_CUH_
