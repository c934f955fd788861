// Turns one product of 16-bit points into proven lower bounds on their distances, and keeps the two
// least for each query and group. docs/error-bounds.md derives the bounds.
#pragma once

#include "hip/neighbours/gram_tiles.h"

namespace hipgrad::hip::neighbours {

// A pair's value is its product times both points' factors, plus both points' offsets. That is a
// squared distance, 1 - cos, or -<a, b> / |a|.
struct BoundTerms {
  Vector<float, 2> factor_and_offset[kTile];
  // For a Euclidean query, its representation error, or infinity if it has no bounds. For a gallery
  // point, that error over the point's norm, as the largest in this column of the segment so far.
  float error[kTile];
};

struct HeldBoundTerms {
  BoundTerms queries, gallery[kHeldTiles];
  float query_norm[kTile];
};

// If the points have anchors, a pair whose anchors differ also gets both points' gaps. The last
// bits of a gap hold its point's anchor.
struct HeldGaps {
  uint32_t queries[kTile], gallery[kHeldTiles][kTile];

  static HIPGRAD_DEVICE uint32_t of(const Membership& member) {
    return bit_cast<uint32_t>(member.gap) / kMostAnchors * kMostAnchors + member.anchor;
  }
  static HIPGRAD_DEVICE float between(uint32_t a, uint32_t b) {
    return (a ^ b) % kMostAnchors != 0 ? bit_cast<float>(a) + bit_cast<float>(b) : 0;
  }
};

// Computes a point's terms from its PointNorm.
struct BoundModel {
  Measure::Kind kind;
  float kept;  // the factor that lowers a squared norm by its worst-case rounding error
  // For an angular distance, the errors that are not measured for each point, over |a| |b|.
  float unmeasured;

  // A squared norm went through `roundings`. `of_query` bounds a query's representation error, over
  // its norm.
  BoundModel(const Problem& problem, int64_t roundings, float of_query, const Limits& limits)
      : kind(problem.measure.kind), kept(1 - static_cast<float>(roundings) * 0x1p-24F) {
    // A lane of the refinement sums up to 8 terms at a time.
    const int64_t refined = 3 * (16 + problem.features / (4 * refining_lanes(problem)));
    unmeasured = limits.matrix_sum_loss * static_cast<float>(ceil_div(problem.features, 16)) +
                 static_cast<float>(roundings + refined) * 0x1p-24F +
                 (kind == Measure::kInnerProduct ? of_query : 0);
  }

  HIPGRAD_DEVICE void set_query(HeldBoundTerms& terms, int row,
                                const PointNorm<float>& norm) const {
    const Size size(norm);
    Vector<float, 2> found{};
    float error = 0;
    if (is_absent(norm)) {
      found = {{0, kInfinity<float>}};
    } else if (kind != Measure::kMinkowski) {
      const float offset = kind == Measure::kCosine ? 1 - size.relative_error : 0;
      found = {{-norm.scale * size.inverse, has_angles(norm) ? offset : -kInfinity<float>}};
    } else if (norm.high < kMostQuerySquare) {
      found = {{-2 * norm.scale, lowered_square(norm)}};
      error = fabs(norm.low);
    } else {
      error = kInfinity<float>;
    }
    terms.queries.factor_and_offset[row] = found;
    terms.queries.error[row] = error;
    terms.query_norm[row] = size.norm;
  }

  // `largest_error` is the column's running maximum.
  HIPGRAD_DEVICE void set_point(BoundTerms& terms, int column, const PointNorm<float>& norm,
                                float& largest_error) const {
    const Size size(norm);
    Vector<float, 2> found{{norm.scale, has_parts(norm) ? lowered_square(norm) : kHugeSquare}};
    if (kind == Measure::kMinkowski) {
      largest_error = fmax(largest_error, size.relative_error);
    } else {
      const bool is_cosine = kind == Measure::kCosine;
      const float error = (size.relative_error + unmeasured) * (is_cosine ? 1 : size.norm);
      found = {{is_cosine ? norm.scale * size.inverse : norm.scale,
                has_angles(norm) ? -error : -kInfinity<float>}};
    }
    if (is_absent(norm) || is_surplus(norm)) found = {{0, kInfinity<float>}};
    terms.factor_and_offset[column] = found;
    terms.error[column] = largest_error;
  }

 private:
  struct Size {
    float inverse, norm, relative_error;

    HIPGRAD_DEVICE explicit Size(const PointNorm<float>& point) {
      const float square = has_parts(point) ? point.high : 0;
      inverse = fast_rsqrt(fmax(square, kLeastSquare));
      norm = square * inverse;
      relative_error = kRoundedUp * fabs(point.low) * inverse;
    }
  };

  HIPGRAD_DEVICE float lowered_square(const PointNorm<float>& norm) const {
    return fma(norm.high, kept, -fmax(norm.least, kLeastSquare));
  }
};

// The epilogue of a filter. It keeps each query's bounds across the tiles of a segment, and stores
// them at the segment's end.
//
// Values are compared as signed integers. That reverses the order among negative floats, which is
// harmless for distances, since those are clamped to 0 later. kSigned keeps that order.
template <class Product, bool kSpans, bool kSigned>
class BoundsEpilogue {
  using Unit = typename Product::Unit;

 public:
  HIPGRAD_DEVICE BoundsEpilogue(const Chunk& chunk, const QueryTile& queries, uint32_t member_mask,
                                int first_segment, int tiles)
      : summaries_(queries.summaries<Summary>(chunk)),
        rows_(queries.rows),
        groups_(chunk.groups),
        tiles_(tiles),
        member_mask_(member_mask),
        tile_{first_segment} {}

  HIPGRAD_DEVICE const GalleryTile& tile() const { return tile_; }

  // A wave that is `idle` has no queries. Without anchors, there are no `gaps`.
  HIPGRAD_DEVICE void add(const Product& product, const HeldBoundTerms& terms, bool idle,
                          const HeldGaps* gaps = nullptr) {
    const BoundTerms& gallery = terms.gallery[tile_.held];
    if (!kSigned && gaps != nullptr) {
      keep_least(product, terms.queries, gallery, [&](float value, int row, int column) {
        return value + HeldGaps::between(gaps->queries[row], gaps->gallery[tile_.held][column]);
      });
    } else if (!idle) {
      keep_least(product, terms.queries, gallery,
                 [](float value, int /*row*/, int /*column*/) { return value; });
    }
    if (!idle && tile_.number + 1 == tiles_) store(terms, gallery);
    tile_.advance(tiles_);
  }

 private:
  static HIPGRAD_DEVICE int key_of(float value) {
    return kSigned ? static_cast<int>(ordered(value) ^ kSignBit<uint32_t>) : bit_cast<int>(value);
  }
  static HIPGRAD_DEVICE float lesser(float a, float b) {
    return kSigned ? fmin(a, b) : bit_cast<float>(std::min(bit_cast<int>(a), bit_cast<int>(b)));
  }

  template <class WithGaps>
  HIPGRAD_DEVICE void keep_least(const Product& product, const BoundTerms& queries,
                                 const BoundTerms& gallery, WithGaps with_gaps) {
    const int first_member = tile_.number * kSpan;
    const auto tagged = [&](float value, int number) {
      return static_cast<int>((key_of(value) & ~member_mask_) | number);
    };
    Array<Array<float, kLaneSums>, Product::kDown> of_span;
#pragma unroll
    for (int j = 0; j < kSpan; j += 2) {
      limit_scheduling();
      // Without uniform(), the compiler would add `first_member` and `tile` to each key separately.
      const auto member = [&](int tile) {
        return static_cast<int>(kSpans ? first_member : uniform(first_member + tile));
      };
      const int left = member(j), right = member(j + 1);
#pragma unroll
      for (int i = 0; i < Product::kDown; ++i) {
#pragma unroll
        for (int e = 0; e < kLaneSums; ++e) {
          const int row = Product::first_row(i) + Unit::row(e);
          const auto a = queries.factor_and_offset[row];
          const auto value = [&](int tile) {
            const int column = tile * kTileSide + Unit::column(e);
            const auto b = gallery.factor_and_offset[column];
            return with_gaps(fmaf(product.accumulators[i][tile][e], a[0] * b[0], a[1] + b[1]), row,
                             column);
          };
          if constexpr (kSpans) {
            of_span[i][e] =
                lesser(j == 0 ? value(j) : lesser(of_span[i][e], value(j)), value(j + 1));
            if (j + 2 == kSpan) bounds_[i][e].add(tagged(of_span[i][e], left));
          } else {
            const int x = tagged(value(j), left), y = tagged(value(j + 1), right);
            bounds_[i][e].add(std::min(x, y), std::max(x, y));
          }
        }
      }
    }
  }

  // Turns a key into a bound on the refinement's key. For a distance, the root of the key is
  // lowered by `share` of itself and by `error`, as the triangle inequality allows.
  HIPGRAD_DEVICE uint32_t bound_of(int key, float share, float error, float query_norm) const {
    // The condition uses & instead of &&, so that it needs no branch.
    const bool none = (key >= static_cast<int>(kInfinityBits)) & is_finite(error);
    const uint32_t bits = key & ~member_mask_;
    uint32_t bound;
    if constexpr (kSigned) {
      bound =
          ordered(fmax(from_ordered(bits ^ kSignBit<uint32_t>) * query_norm, -kInfinity<float>));
    } else {
      const float square = fmax(bit_cast<float>(bits), 0.0F);
      const float inverse = fast_rsqrt(fmax(square, kSmallest<float>));
      const float apart = fmax(fma(square * (1 - 0x1p-20F - share), inverse, -error), 0.0F);
      bound = bit_cast<uint32_t>(apart * apart);
    }
    return (bound & ~member_mask_) | (key & member_mask_) | (none ? UINT32_MAX : 0);
  }

  HIPGRAD_DEVICE void store(const HeldBoundTerms& terms, const BoundTerms& gallery) {
    constexpr float kLeastNorm = 1e-12F;  // the root of kLeastSquare
    Summary* const summaries = summaries_ + tile_.segment * kTileGroups;
#pragma unroll
    for (int e = 0; e < kLaneSums; ++e) {
      float share = 0;
#pragma unroll
      for (int j = 0; j < kSpan && !kSigned; ++j)
        share = fmax(share, gallery.error[j * kTileSide + Unit::column(e)]);
#pragma unroll
      for (int i = 0; i < Product::kDown; ++i) {
        const int row = Product::first_row(i) + Unit::row(e);
        const float norm = terms.query_norm[row];
        const float error =
            fma(share, 2 * kLeastNorm + norm, kRoundedUp * terms.queries.error[row]);
        const Summary summary{bound_of(bounds_[i][e].first, share, error, norm),
                              bound_of(bounds_[i][e].second, share, error, norm)};
        if (row < rows_) summaries[row * groups_ + Unit::column(e)] = summary;
        bounds_[i][e] = {};
      }
    }
  }

  Summary* summaries_;
  int rows_, groups_, tiles_;
  uint32_t member_mask_;
  GalleryTile tile_;
  Array<Array<TwoLeast<int>, kLaneSums>, Product::kDown> bounds_{};
};

}  // namespace hipgrad::hip::neighbours
