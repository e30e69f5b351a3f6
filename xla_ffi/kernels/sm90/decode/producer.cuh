// The warps that gather an item's vectors: by the TMA where they lie side by side, and else each by
// its own address. Keys outside the item's run are never read: they may hold NaN.
#pragma once

#include "xla_ffi/kernels/decoding/gather.cuh"
#include "xla_ffi/kernels/sm90/decode/shared.cuh"

namespace jax_fattn::hopper::decode {

// Copies a warp's share of a tile's rows, a few at a time and a lane for each word of a panel. Row
// r is the vector `index_of(r)` of the array. Rows from `count` on become zeros, as do those with a
// negative index, and all from kBytes to the end of kFilled words.
template <int kBytes, int kFilled, int kRows, int kWidth, typename IndexOf, typename At>
INLINE void Gather(const Tile<kRows, kWidth>& tile, const char* array, uint32_t stride,
                   const IndexOf& index_of, int count, uint64_t policy, At& at) {
  constexpr int kLanes = kFilled > 4 ? 8 : 4, kAtOnce = 32 / kLanes;
  constexpr int kOwnRows = kRows / kProducerWarps;
  constexpr int kBatch = kOwnRows < 8 * kAtOnce ? kOwnRows / kAtOnce : 8;
  const int own_row = threadIdx.x / 32 % kProducerWarps * kOwnRows + Lane() / kLanes;
  const int word = Lane() % kLanes;
  const uint32_t first = tile.WordAddress(own_row, word);
  // The compiler would else keep each row's predicate from one tile for the next, and spill.
  const int own_count = Uniform(count) - own_row;
  array += 16 * word;
  asm volatile("" : "+l"(array));  // Or it would add the terms for every row.
#pragma unroll
  for (int begin = 0; begin < kOwnRows; begin += kBatch * kAtOnce) {
    uint32_t indices[kBatch];  // These come first, since each would wait for the copies before it.
#pragma unroll
    for (int j = 0; j < kBatch; ++j) indices[j] = index_of(own_row + begin + j * kAtOnce);
    if (begin == 0) at.WaitUntilEmpty();
#pragma unroll
    for (int j = 0, row = begin; j < kBatch; ++j, row += kAtOnce) {
      const char* vector = array + uint64_t{stride} * indices[j];
#pragma unroll
      for (int i = 0; i < kFilled; i += 8) {
        if (i + kLanes > kFilled && i + word >= kFilled) break;
        const uint32_t to = (first ^ row % 8 * 16) + row * kRowBytes + i / 8 * tile.kPanelBytes;
        const bool exists = row < own_count && (!kIsMasked || int(indices[j]) >= 0);
        CopyWord<kBytes, kLanes>(to, vector + 16 * i, i, word, exists, policy);
      }
    }
  }
  at.full().ArriveAfterCpAsync();
  at.Advance();
}

// Copies a warp's share of a tile's pieces. Rows from `count` on become zeros.
template <int kFilled, int kWidth, typename At>
INLINE void LoadPieces(const Tile<kKeyTile, kWidth>& tile, const TensorMap& map, int kv_head,
                       uint32_t tokens, int count, uint64_t policy, At& at) {
  constexpr int kOwnPieces = kKeyTile / kPieceKeys / kProducerWarps, kPanels = CeilDiv(kFilled, 8);
  const int first_row = threadIdx.x / 32 % kProducerWarps * kOwnPieces * kPieceKeys;
  const int token = LoadInteger(tokens + 4 * (first_row + Lane() % kOwnPieces * kPieceKeys));
  at.WaitUntilEmpty();
  at.full().ArriveExpectTx(Lane() == 0 ? kOwnPieces * kPanels * kPieceKeys * kRowBytes : 0);
#pragma unroll 1
  for (int piece = 0; piece < kOwnPieces; ++piece) {
    const int row = Uniform(first_row) + piece * kPieceKeys, first = __shfl_sync(~0u, token, piece);
    const int keys = min(max(count - row, 0), kPieceKeys);
    if (!ElectSync()) continue;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      TmaLoadPanel(tile.RowAddress(row, i), map, i * kPanelWidth, kv_head, first, keys, at.full(),
                   policy);
    }
  }
  at.Advance();
}

class Producer {
 public:
  INLINE Producer(const MainParams& params, Shared& shared)
      : params_(params), p_(params.p), shared_(shared), states_(shared) {}

  INLINE void Run() {
    while (true) {
      states_.items.WaitUntilFull();
      const Item& item = shared_.items[states_.items.stage()];
      const int tiles = ReadAsWarp(item.tiles);
      if (tiles < 0) return CpAsyncWaitAll();
      Load(item, tiles);
      states_.items.Release();
    }
  }

 private:
  INLINE void Load(const Item& item, int tiles) {
    kv_head_ = ReadAsWarp(item.kv_head), keys_left_ = ReadAsWarp(item.keys);
    policy_ = CachePolicy(ReadAsWarp(item.has_sole_reader));
    is_in_pieces_ = !kIsMasked && params_.has_maps &&
                    (!p_.table.data || ReadAsWarp(item.first_key) % kPieceKeys == 0);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, keys_left_ -= kKeyTile) {
      states_.tokens.WaitUntilFull();
#if STORED_STAGES
      LoadTile<kKeyBytes, kHeadSize / 16>(p_.key, params_.key, shared_.stored, states_.stored);
#else
      LoadTile<kKeyBytes, kHeadWidth / 8>(p_.key, params_.key, shared_.key, states_.keys);
#endif
      // Second, because the previous item may hold on to its queries for longer.
      if (tile == 0) LoadQueries(item);
#if !SHARES_POOL && STORED_STAGES
      LoadTile<kValueBytes, kValueSize / 16>(p_.value, params_.value, shared_.stored,
                                             states_.stored);
#elif !SHARES_POOL
      LoadTile<kValueBytes, kValueWidth / 8>(p_.value, params_.value, shared_.value,
                                             states_.values);
#endif
      states_.tokens.ReleaseAsLane();
    }
  }

  template <int kBytes, int kFilled, typename Stages, typename At>
  INLINE void LoadTile(const char* pool, const TensorMap& map, const Stages& stages, At& at) const {
    const uint32_t tokens = SharedAddress(shared_.tokens, states_.tokens.stage());
    if (is_in_pieces_)
      return LoadPieces<kFilled>(stages[at.stage()], map, kv_head_, tokens, keys_left_, policy_,
                                 at);
    Gather<kBytes, kFilled>(
        stages[at.stage()], pool + kv_head_ * kBytes, p_.kv_heads * kBytes,
        [&](int row) { return LoadInteger(tokens + 4 * row); }, keys_left_, policy_, at);
  }

  INLINE void LoadQueries(const Item& item) {
    const int row = ReadAsWarp(item.row), first_query = ReadAsWarp(item.first_query);
    int first = ReadAsWarp(item.first_vector);
#pragma unroll 1
    for (const int end = first + ReadAsWarp(item.vectors); first < end; first += kUnitVectors) {
      const auto index_of = [&](int vector) {
        return p_.PlaceOf(row, first_query, kv_head_, min(first + vector, end - 1)).vector;
      };
      Gather<kQueryBytes, kHeadWidth / 8>(shared_.query[states_.queries.stage()], p_.query,
                                          kQueryBytes, index_of, end - first, policy_,
                                          states_.queries);
    }
  }

  const MainParams& params_;
  const Params& p_;
  Shared& shared_;
  PipelineStates states_;
  int kv_head_, keys_left_;
  uint64_t policy_;
  bool is_in_pieces_;
};

}  // namespace jax_fattn::hopper::decode
