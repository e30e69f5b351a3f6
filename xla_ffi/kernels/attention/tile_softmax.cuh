// The online softmax of a lane's two rows, for weights in e4m3.
//
// That type spans only 15 powers of two, so a tile's weights are relative to its own greatest
// logit, and a heavy key in another tile flushes none of them. The tile's product then counts by a
// factor in float32.
#pragma once

#include "xla_ffi/kernels/attention/remainders.cuh"

namespace jax_fattn {

// With kSumsExactly, it also sums the weights as they were before they were rounded.
template <int kKeyTile, bool kSumsExactly>
class TileSoftmax {
  // These are in powers of two. The greatest weight is one that e4m3 holds exactly.
  static constexpr float kGreatestWeight = 8, kLargestLead = 16;
  static constexpr float kLargeProducts = 32, kLargeOffset = 48, kLargestOffset = 4096;
  static constexpr int kLaneKeys = kKeyTile / 4;

 public:
  using Logits = float[kKeyTile / 2];
  using NarrowP = Narrowed<E4M3, kKeyTile>;

  // A lane's unscaled logit is `unit` times a number less `origin`. Its element is that number, or
  // the subnormal float that has its bits.
  struct Coding {
    float unit = 1, origin = 0;
    bool is_subnormal = false;
  };
  // A row's weights are Exp2(element * scale + offset).
  struct Exponent {
    float scale, offset;
  };
  // The tile's products with the values and with ones count by these, for each row.
  struct Factors {
    float of_values[2], of_total[2];
  };

  INLINE void SetScales(float first, float second) {
    scales_[0] = ScaleForExp2(first);
    scales_[1] = ScaleForExp2(second);
  }

  INLINE void Restart() {
    reference_[0] = reference_[1] = -Infinity();
    exact_[0] = exact_[1] = rounded_[0] = rounded_[1] = 0;
    rough_rows_ = 0;
  }

  INLINE static float PeakOf(const Logits& logits, int second) {
    float peaks[] = {logits[ElementOf(second, 0)], logits[ElementOf(second, 1)]};
#pragma unroll
    for (int j = 2; j < kLaneKeys; ++j)
      peaks[j % 2] = fmaxf(peaks[j % 2], logits[ElementOf(second, j)]);
    return MaxOfQuad(fmaxf(peaks[0], peaks[1]));
  }

  // One instruction compares three integers.
  INLINE static float PeakOf(const int (&integers)[kKeyTile / 2], int second,
                             const Coding& coding) {
    const auto at = [&](int j) { return integers[ElementOf(second, j)]; };
    int peak = max(at(0), at(1));
#pragma unroll
    for (int j = 2; j < kLaneKeys; j += 2) peak = __vimax3_s32(peak, at(j), at(j + 1));
    return MaxOfQuad((peak - coding.origin) * coding.unit);
  }

  // Whether unscaled logits up to this size will leave their elements as they are in Begin.
  INLINE bool IsModest(float logit) const {
    return logit * fmaxf(scales_[0], scales_[1]) < kLargestOffset - 2 * kGreatestWeight;
  }

  // A reference moves only for a tile that is far above it. Then `rescale` gets the factors for
  // what has been summed. With kRefines, `refine(rows)` is to make the logits of those rows exact,
  // since they count, and are large or made of large products. `squares(second)` gives the sum of
  // those of one logit. Each row decides alone, so its bits do not depend on its neighbours.
  template <bool kRefines, typename Rescale, typename Refine, typename Squares>
  INLINE void Begin(Logits& elements, float (&peaks)[2], Factors& factors, const Rescale& rescale,
                    const Refine& refine, const Squares& squares) {
    constexpr float kUsualOffset = kRefines ? kLargeOffset : kLargestOffset;
    float leads[2];
    Place(peaks, leads);
    const float offset = fmaxf(fabsf(exponents_[0].offset), fabsf(exponents_[1].offset));
    if (__any_sync(~0u, (fmaxf(leads[0], leads[1]) > kLargestLead) | (offset > kUsualOffset) |
                            (kRefines && rough_rows_))) {
#pragma unroll
      for (int second = 0; kRefines && second < 2; ++second) {
        // This holds for a row's first tile.
        if (const bool moves = leads[second] > kLargestLead; __any_sync(~0u, moves)) {
          const float size = squares(second) * scales_[second] * scales_[second];
          rough_rows_ |= (moves && size > kLargeProducts * kLargeProducts) << second;
        }
      }
      const auto is_rough = [&](int second) {
        return (fabsf(exponents_[second].offset) > kLargeOffset || rough_rows_ >> second & 1) &&
               leads[second] > -2 * kLargestLead;
      };
      if (const bool rows[] = {is_rough(0), is_rough(1)};
          kRefines && __any_sync(~0u, rows[0] | rows[1])) {
        refine(rows);
        peaks[0] = PeakOf(elements, 0), peaks[1] = PeakOf(elements, 1);
        Place(peaks, leads);
      }
      float of_sums[2];
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const bool moves = leads[second] > kLargestLead, is_empty = peaks[second] == -Infinity();
        of_sums[second] = moves ? Exp2(-leads[second]) : 1;
        exact_[second] *= of_sums[second], rounded_[second] *= of_sums[second];
        if (moves) reference_[second] = peaks[second], leads[second] = 0;
        if (is_empty) leads[second] = -Infinity();
        // A huge logit's rounding in a fused product could overflow.
        const bool is_huge = fabsf(exponents_[second].offset) > kLargestOffset;
        const float base = is_huge && !is_empty ? peaks[second] : 0;
        if (is_huge) exponents_[second].offset = kGreatestWeight;
#pragma unroll
        for (int j = 0; j < kLaneKeys; ++j) elements[ElementOf(second, j)] -= base;
      }
      rescale(of_sums);
    }
#pragma unroll
    for (int second = 0; second < 2; ++second)
      factors.of_values[second] = factors.of_total[second] = Exp2(leads[second]);
  }

  // Where each value has a scale of its own, the weights must carry it. Their total must not, so
  // it is summed here. `for_each_power(visit)` calls `visit(element, power)`, where the scale is
  // that power of two.
  template <typename ForEachPower>
  INLINE void FoldScales(Logits& elements, Factors& factors, const ForEachPower& for_each_power) {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kLaneKeys; ++j)
        sum += Exp2(elements[ElementOf(second, j)] = PowerOf(elements, second, j));
      AddTotal(second, SumOfQuad(sum), factors);
    }
    for_each_power([&](int i, float power) {
      if (elements[i] != -Infinity()) elements[i] += power;
    });
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const float excess = fmaxf(PeakOf(elements, second), -kLargestOffset) - kGreatestWeight;
      exponents_[second] = {1, -excess};
      factors.of_values[second] *= Exp2(excess), factors.of_total[second] = 0;
    }
  }

  // `near_end(zero)` is called with a zero that is known only when most weights are.
  template <typename NearEnd>
  INLINE void Exponentiate(const Logits& elements, const Factors& factors, NarrowP& P,
                           const NearEnd& near_end) {
    float sums[2] = {};
    Fill(P, [&](int second, int j) {
      const auto at = [&](int i) { return Exp2(PowerOf(elements, second, j + i)); };
      const float a = at(0), b = at(1), c = at(2), d = at(3);
      if (j == kLaneKeys - 12 && second == 0) near_end(__float_as_uint(a) >> 31);
      sums[second] += (a + b) + (c + d);
      return PackFour<E4M3>(a, b, c, d);
    });
#pragma unroll
    for (int second = 0; kSumsExactly && second < 2; ++second)
      exact_[second] = fmaf(sums[second], factors.of_total[second], exact_[second]);
  }

  // The bits of an e4m3 number are nearly eight times its logarithm, so this needs no exponential.
  // A weight is then 3.1% off, where rounding alone leaves 2.6%. The bits are found as those of a
  // subnormal float16, whose conversion also takes what is negative to zero.
  INLINE void Approximate(const Logits& elements, const Coding& coding, NarrowP& P) const {
    constexpr float kLastBit = 0x1p-24f, kBitsOfOne = 56, kMeanExcess = 0.46f;
    // A subnormal's last bit is 2^-149, and the whole factor would not fit a float.
    const float half_factor = coding.is_subnormal ? 0x1p127f : 4 * kLastBit;
    Fill(P, [&](int second, int j) {
      const float of_unit = exponents_[second].scale * coding.unit;
      const float scale = 2 * of_unit * half_factor;
      const float offset = fmaf(fmaf(-coding.origin, of_unit, exponents_[second].offset),
                                8 * kLastBit, (kBitsOfOne - kMeanExcess) * kLastBit);
      const auto at = [&](int i) {
        return fmaf(elements[ElementOf(second, j + i)], scale, offset);
      };
      return __byte_perm(PackPositiveHalves(at(0), at(1)), PackPositiveHalves(at(2), at(3)),
                         0x6420);
    });
  }

  // `sum` is that of all of a row's weights in a tile.
  INLINE void AddTotal(int second, float sum, const Factors& factors) {
    rounded_[second] = fmaf(sum, factors.of_total[second], rounded_[second]);
  }

  // The sums of the products are kInflation times as large as these totals have it.
  static constexpr float kInflation = 1 << int(kGreatestWeight);

  INLINE Totals Finish(int second, float scale) const {
    const float exact = kSumsExactly ? SumOfQuad(exact_[second]) : rounded_[second];
    return {__fmul_rn(reference_[second], scale), exact / kInflation,
            rounded_[second] / kInflation};
  }

 private:
  // Gives the peaks' leads over the references, and sets the exponents.
  INLINE void Place(const float (&peaks)[2], float (&leads)[2]) {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      leads[second] = (peaks[second] - reference_[second]) * scales_[second];
      exponents_[second] = {scales_[second],
                            fmaf(-peaks[second], scales_[second], kGreatestWeight)};
    }
  }

  INLINE float PowerOf(const Logits& elements, int second, int j) const {
    return fmaf(elements[ElementOf(second, j)], exponents_[second].scale,
                exponents_[second].offset);
  }

  // `four(second, j)` gives the weights of the lane's keys from `j` on.
  template <typename Four>
  INLINE static void Fill(NarrowP& P, const Four& four) {
#pragma unroll
    for (int i = 0; i < kLaneKeys / 2; ++i) P[i / 4][i % 4] = four(i % 2, i / 2 * 4);
  }

  float scales_[2];
  float reference_[2];  // It is unscaled.
  float exact_[2];      // These sum this lane's columns.
  float rounded_[2];
  uint32_t rough_rows_;    // It has a bit for each row whose products were found to be large.
  Exponent exponents_[2];  // These are the present tile's.
};

}  // namespace jax_fattn
