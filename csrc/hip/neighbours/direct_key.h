// The arithmetic of a direct key. The filter and the refinement both compute such keys, and must
// get the same bits, so both add a pair's terms in the order of the features.
#pragma once

#include "hip/neighbours/search.h"

namespace hipgrad::hip::neighbours {

template <class Real, bool kAngular>
struct DirectKey {
  using Bits = BitsOfReal<Real>;

  // With this many terms between the steps of compensated summation, a key is within 4.5e-6.
  static constexpr int kFoldTerms = 64;

  // Whether a sum is folded after `done` of its `features` terms.
  static HIPGRAD_DEVICE bool folds(int done, int features) {
    return sizeof(Real) == 4 && done % kFoldTerms == 0 && done < features;
  }

  static HIPGRAD_DEVICE Real add(Real sum, Real a, Real b) {
    return kAngular ? fma(a, b, sum) : fma(a - b, a - b, sum);
  }

  // The size of a row, for the cosine.
  struct Size {
    Real total = 0, recent = 0, largest = 0;

    HIPGRAD_DEVICE void add(Real x) {
      recent = fma(x, x, recent);
      largest = fmax(largest, fabs(x));
    }

    // It is 0 for a zero row, and NaN for a norm that is out of range. A row with a NaN needs no
    // mark, since its sums are NaN.
    HIPGRAD_DEVICE Real inverse_norm() const {
      constexpr Real kLeast = sizeof(Real) == 4 ? 1e-30 : 1e-290, kMost = 1 / kLeast;
      const Real square = total + recent;
      if (square > kLeast && square < kMost) return 1 / sqrt(square);
      return largest == 0 || is_nan(square) ? 0 : NAN;
    }
  };

  // `factor` is the gallery point's inverse norm for the cosine, and 1 otherwise.
  static HIPGRAD_DEVICE Bits of(Real sum, Real factor) {
    if (kAngular && is_nan(factor)) return kUnknownKey<Bits>;
    if (is_nan(sum)) return ~Bits{0};
    // The sum with 0 gives both zeros one sign.
    return kAngular ? ordered(fma(-sum, factor, Real{0})) : bit_cast<Bits>(sum);
  }

  // Computes a key in one thread, for a query whose norm is in range.
  static HIPGRAD_DEVICE Bits of_pair(const Search& search, const Query& query, int64_t point) {
    const int64_t row = query.gallery_offset + point * search.gallery.row_stride;
    Real total = 0, recent = 0;
    Size size;
#pragma unroll 1
    for (int f = 0; f < search.features; ++f) {
      const Real b = coordinate<Real>(search, search.gallery, row, f);
      recent = add(recent, coordinate<Real>(search, search.queries, query.offset, f), b);
      if (kAngular) size.add(b);
      if (!folds(f + 1, search.features)) continue;
      fold(total, recent);
      if (kAngular) fold(size.total, size.recent);
    }
    return of(total + recent, search.kind == Measure::kCosine ? size.inverse_norm() : 1);
  }
};

}  // namespace hipgrad::hip::neighbours
