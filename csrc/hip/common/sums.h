// Two ways to keep a product's sums more accurate than one set of accumulators does. Matrix cores
// truncate each term to the precision of the accumulator, so a large sum loses its small terms.
// main_loop() takes either of these in place of a BlockProduct.
#pragma once

#include "hip/common/product.h"

namespace hipgrad::hip {

// The product of the operands' first parts goes to `high`. The much smaller products of parts p and
// q with 0 < p + q <= 2 go to `low`, which takes no registers if the operands have only one part.
template <class BlockSums, int kParts>
struct HighAndLowSums {
  using Product = BlockSums;

  Product high, low;

  template <class A, class B>
  struct Products {
    PartProducts<0, 0, Product, A, B> of_high;
    PartProducts<1, 2, Product, A, B> of_low;

    template <int kSlice, int kSlices>
    HIPGRAD_DEVICE void start(int depth) const {
      of_high.template start<kSlice, kSlices>(depth);
      if constexpr (kParts > 1) of_low.template start<kSlice, kSlices>(depth);
    }
  };

  template <class A, class B>
  HIPGRAD_DEVICE Products<A, B> products(A a, B b) {
    return {{high, a, b}, {low, a, b}};
  }

  template <int kPending>
  HIPGRAD_DEVICE void await() {
    high.template await<kPending>();
    if constexpr (kParts > 1) low.template await<kPending>();
  }
};

// A BlockProduct whose sums can be restarted, so that they stay small.
template <class BlockSums>
class RestartedSums : public BlockSums {
 public:
  // Moves the sums into totals outside the matrix cores. The accumulators keep what that addition
  // rounded away, as in compensated summation. A sum that is infinite becomes NaN.
  HIPGRAD_DEVICE void restart() {
    this->for_each([&](auto place, float& recent) {
      float& total = totals_.at(place);
      const float sum = total + recent;
      recent -= sum - total;
      total = sum;
    });
  }

  // Leaves the whole sums in the accumulators.
  HIPGRAD_DEVICE void finish() {
    this->for_each([&](auto place, float& recent) { recent += totals_.at(place); });
  }

 private:
  BlockSums totals_;
};

}  // namespace hipgrad::hip
