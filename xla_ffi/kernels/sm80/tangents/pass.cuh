// One pass of tangents, for whichever side is held. With t for a tangent, and U for that of a logit
// less that of the lse:
//
//   values += P · tvalue + (P U) · value
//   heads  += dS · thead + tdS · head,  where tdS = dS U + P (tdP - tdelta)
//
// The first is the tangent of the output or of dvalue, and the second that of dquery or of dkey.
#pragma once

#include "xla_ffi/kernels/sm80/narrowing.cuh"
#include "xla_ffi/kernels/sm80/tangents/rows.cuh"

namespace jax_fattn::portable {

class TangentPass {
  using Chunks = Chunk[kChunksAtOnce];
  static constexpr bool kNeedsDP = kMakesHeads && kMovesLse;
  // The first pass takes a sink's tangent into account only at its end.
  static constexpr bool kWeighsValues =
      kMakesValues && (kPass == kTangent ? kMovesLogits : kMovesLse);
  static constexpr bool kWeighsTValues = kMakesValues && kPasses<kTValue>;

  // What a step has of each pair.
  struct Pairs {
    Parts P, tdots, dP, tdP;
    Parts derivatives, bends;  // These are as in Logit.
    Parts U;                   // At first it has only what does not come from the dot product.
  };

 public:
  INLINE explicit TangentPass(const TangentParams& p) : p_(p), walk_(p), scorer_(p) {}

  INLINE void Run() {
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      walk_.Run(
          scorer_,
          [&] {
            Take(head_, thead_), Take(value_, tvalue_);
            if (is_first) rows_.Find(p_, scorer_);
          },
          [&](const Chunks& chunks, const auto& prefetch) { Add(chunks, prefetch); });
      head_.Release(), thead_.Release(), value_.Release(), tvalue_.Release();
      const bool was_off = kPass == kTangent && rows_.SubtractOutputs(p_, scorer_, values_);
      if (!kFindsCentres || !kMovesLogits || !is_first) break;
      if (!Uniform(__syncthreads_or(was_off))) break;
      rows_.Restart(values_);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) Store(i / 2, i % 2);
  }

 private:
  template <Vector... kVector>
  INLINE void Take(OwnVectors<kVector>&... own) const {
    ((kIsHeld<kVector> ? own.Fetch(Given<kVector, true>(p_, walk_.first_head()), walk_.at().first,
                                   HeldLength(p_))
                       : void()),
     ...);
    (own.Take(Holding<kVector>()), ...);
  }

  template <typename Prefetch>
  INLINE void Add(const Chunks& chunks, const Prefetch& prefetch) {
    Pairs x;
    OpenProducts();
    StartDots<true, kMovesDots>(head_, thead_, chunks[0], x.P, x.tdots);
    StartDots<kNeedsDP, kMovesDP>(value_, tvalue_, chunks[0], x.dP, x.tdP);
    CloseProducts(), prefetch(), AwaitProducts();
    Keep<true>(x.P), Keep<kMovesDots>(x.tdots), Keep<kNeedsDP>(x.dP), Keep<kMovesDP>(x.tdP);
    [[maybe_unused]] NarrowParts P, PU, dS, tdS;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Chunk& chunk = chunks[part / kSlabs];
      const int slab = part % kSlabs;
      MakeP(chunk, slab, part, x);
      if (kWeighsTValues) NarrowKept(chunk, slab, x.P[part], P[part]);
      if (Rows::kSumsNarrowP) rows_.Add(Rows::kOfNarrowP, slab, x.P[part]);
      MakeU(chunk, slab, part, x, PU[part]);
      if (kMakesHeads)
        MakeDS(chunk, slab, part, x, dS[part]), MakeTDS(chunk, slab, part, x, tdS[part]);
    }
    const uint32_t stage = chunks[0].stage;
    const int number = chunks[0].number;
    OpenProducts();
    if constexpr (kWeighsTValues) values_.Add(P, Passing<kTValue>(stage), number);
    if constexpr (kWeighsValues) values_.Add(PU, Passing<kValue>(stage), number);
    if constexpr (kMakesHeads && kPasses<kTHead>) heads_.Add(dS, Passing<kTHead>(stage), number);
    if constexpr (kMakesHeads) heads_.Add(tdS, Passing<kHead>(stage), number);
    CloseProducts(), AwaitProducts();
    Keep<kMakesHeads>(heads_.of), Keep<kMakesValues>(values_.of);
  }

  template <bool kWantsDots, bool kWantsTangents, Vector kVector, Vector kItsTangent>
  INLINE static void StartDots(const OwnVectors<kVector>& own,
                               const OwnVectors<kItsTangent>& its_tangent, const Chunk& chunk,
                               Parts& dots, Parts& tdots) {
    const auto passing = Passing<kVector>(chunk.stage);
    if constexpr (kWantsDots) own.Dot(passing, chunk.number, dots);
    if constexpr (kWantsTangents) {
      if constexpr (kIsHeld<kItsTangent>) its_tangent.Dot(passing, chunk.number, tdots);
      if constexpr (kPasses<kItsTangent>)
        own.template Dot<kIsHeld<kItsTangent>>(Passing<kItsTangent>(chunk.stage), chunk.number,
                                               tdots);
    }
  }

  INLINE void MakeP(const Chunk& chunk, int slab, int part, Pairs& x) const {
    Logits tbias;
    if (kMoving.bias)
      LaneMatrices(chunk.stage, slab, chunk.number).ReadBias(tbias, /*of_tangent=*/true);
    const float tslope = kMovesSlopes ? __ldg(p_.tangents.slopes + scorer_.head()) : 0;
    const ByQuery centres = rows_.Read(Rows::kCentre, chunk, slab);
    scorer_.FinishEach(chunk, slab, x.P[part], nullptr,
                       [&](int i, const Logit& logit, float distance) {
                         const mod::Modded& modded = logit.modded;
                         float& moved = x.U[part][i] = kPass == kTangent ? -0.f : -centres[i];
                         if (kMoving.bias) moved += modded.derivative * tbias[i];
                         if (kMovesSlopes) moved -= modded.derivative * tslope * fabsf(distance);
                         if (kMovesTerms) moved += modded.weights[0] * modded.weight_factors[0];
                         x.derivatives[part][i] = logit.derivative, x.bends[part][i] = logit.bend;
                       });
    const ByQuery lses = rows_.Read(Rows::kLse, chunk, slab),
                  remainders = rows_.Read(Rows::kLog2Remainder, chunk, slab);
    Logits& P = x.P[part];
    if (rows_.AreUsual(chunk)) {
      const float scale = ScaleForExp2(scorer_.score().scale());
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i)
        P[i] = Exp2(fmaf(P[i], scale, fmaf(lses[i], -kLog2E, remainders[i])));
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i)
        P[i] = Probability(scorer_.score(), P[i], lses[i], remainders[i]);
    }
  }

  INLINE void MakeU(const Chunk& chunk, int slab, int part, Pairs& x, NarrowP& PU) {
    Logits &U = x.U[part], weights;
    const ByQuery centres = rows_.Read(Rows::kCentre, chunk, slab);
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      if (kPass == kTangent) U[i] -= centres[i];
      if (kMovesDots)
        U[i] = fmaf(x.tdots[part][i], x.derivatives[part][i] * scorer_.score().dot_scale(), U[i]);
    }
    Clean(chunk, x.P[part], U);
    if (!kWeighsValues) return;
    if (kFindsCentres) rows_.Centre(slab, x.P[part], U);
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) weights[i] = x.P[part][i] * U[i];
    if (kPass == kTangent)
      rows_.Add(Rows::kOfPU, slab, weights), rows_.Add(Rows::kOfNarrowPU, slab, weights);
    NarrowKept(chunk, slab, weights, PU);
  }

  // Afterwards P has the transform's derivative in it, and U is the share of tdS that dS gives.
  INLINE void MakeDS(const Chunk& chunk, int slab, int part, Pairs& x, NarrowP& narrow) const {
    Logits &P = x.P[part], &U = x.U[part], &dS = x.dP[part];
    if (!Transform::kIsLinear) {
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        P[i] = P[i] == 0 ? 0 : P[i] * x.derivatives[part][i];
        if (kMovesDots) U[i] = P[i] == 0 ? 0 : fmaf(x.tdots[part][i], x.bends[part][i], U[i]);
      }
    }
    if (!kNeedsDP) return;
    SubtractDeltas(Rows::kDelta, chunk, slab, P, dS);
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) dS[i] *= P[i], U[i] *= dS[i];
    Narrow(dS, narrow);
  }

  INLINE void MakeTDS(const Chunk& chunk, int slab, int part, Pairs& x, NarrowP& narrow) const {
    Logits tdS;
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) tdS[i] = kMovesDP ? x.tdP[part][i] : 0;
    SubtractDeltas(Rows::kTDelta, chunk, slab, x.P[part], tdS);
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i)
      tdS[i] = fmaf(tdS[i], x.P[part][i], kNeedsDP ? x.U[part][i] : -0.f);
    Narrow(tdS, narrow);
  }

  // This takes dP or its tangent back through dropout too.
  INLINE void SubtractDeltas(Rows::Field field, const Chunk& chunk, int slab, const Logits& P,
                             Logits& dP) const {
    const ByQuery deltas = rows_.Read(field, chunk, slab);
    uint32_t words[kLaneColumns];
    if (kHasDropout) scorer_.FindDropoutWords(chunk, words);
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      const bool is_kept = !kHasDropout || p_.dropout.Keeps(scorer_.DropoutWordsOf(slab)[i / 2 % 2],
                                                            words[i / 4 * 2 + i % 2]);
      dP[i] = LessDelta(p_.dropout, is_kept, dP[i], deltas[i]);
    }
    Clean(chunk, P, dP);
  }

  // What is hidden may have overflowed, and zero times that is NaN.
  INLINE static void Clean(const Chunk& chunk, const Logits& P, Logits& x) {
    if (!chunk.is_partial() && !kHasScoreMod && !kHasBias) return;
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) x[i] = P[i] == 0 ? 0 : x[i];
  }

  INLINE void NarrowKept(const Chunk& chunk, int slab, const Logits& weights,
                         NarrowP& narrow) const {
    Narrow(weights, narrow);
    if (!kHasDropout) return;
    uint32_t words[kLaneColumns];
    scorer_.FindDropoutWords(chunk, words);
    DropP(p_.dropout, narrow, scorer_.DropoutWordsOf(slab), [&](int j) { return words[j]; });
  }

  INLINE void Store(int slab, int second) {
    if (kPass == kTangent) return rows_.Store(p_, scorer_, slab, second, values_);
    const bool is_live =
        kHoldsQueries ? rows_.IsLive(slab, second) : scorer_.reach().IsLive(slab, second);
    const int token = scorer_.Token(slab, second), length = HeldLength(p_);
    const int heads = kHoldsQueries ? p_.heads.value : p_.kv_heads;
    const int64_t vector = (int64_t{walk_.row()} * (length - 1) + token) * heads + walk_.at().head;
    if (kMakesHeads) {
      heads_.Store(slab, second, is_live ? scorer_.score().dot_scale() : 0,
                   (kHoldsQueries ? p_.dquery : p_.dkey) + vector * kHeadSize * kBytesOf<Element>,
                   token < length);
    }
    if (kMakesValues) {
      values_.Store(slab, second, is_live ? KeptFactor(p_.dropout) : 0,
                    p_.dvalue + vector * kValueSize * kBytesOf<Element>, token < length);
    }
  }

  const TangentParams& p_;
  const TangentWalk walk_;
  Scorer scorer_;
  Rows rows_;
  OwnVectors<kHead> head_;
  OwnVectors<kTHead> thead_;
  OwnVectors<kValue> value_;
  OwnVectors<kTValue> tvalue_;
  OwnSums<kHeadSize> heads_;
  OwnSums<kValueSize> values_;
};

}  // namespace jax_fattn::portable
