// Points as operands for matrix cores: centred, and split into parts of a narrower type. Plain C++.
// docs/error-bounds.md derives the number formats and their errors.
#pragma once

#include <array>

#include "hip/platform/array.h"
#include "hip/platform/runtime.h"
#include "hip/points/anchors.h"

namespace hipgrad::hip {

// The matrix cores get each coordinate as a sum of `count` parts of type `part`.
struct PartFormat {
  DType part;
  int count;

  static constexpr PartFormat for_distances(DType result_dtype, bool allows_tf32) {
    if (result_dtype == DType::kFloat64) return {result_dtype, 1};
    return {DType::kFloat16, result_dtype == DType::kFloat32 && !allows_tf32 ? 2 : 1};
  }
  // The gradient's product sums over points, so a point cannot have a scale factor of its own. The
  // parts are therefore bfloat16, which has the range to need no scaling.
  static constexpr PartFormat for_gradient(DType dtype, bool allows_tf32) {
    if (dtype == DType::kFloat64 || dtype == DType::kBFloat16) return {dtype, 1};
    return {DType::kBFloat16, dtype == DType::kFloat32 && !allows_tf32 ? 3 : 2};
  }
};

// The factors of a point's truncation error, which is its share of what the matrix cores' sums can
// lose from a squared distance (c in docs/error-bounds.md). The error is `of_first` times the
// running squared norm of the first part, summed over the matrix instructions, plus `of_second`
// times the same sum for the second part.
struct SumLoss {
  float of_first, of_second;
  float second_to_first;  // the typical norm of the second part, relative to the first

  static SumLoss of(PartFormat format, int64_t features, const Limits& limits);
};

// For squared norms outside this range, a product of two scales would underflow, or a sum of two
// squared norms would overflow.
inline constexpr float kLeastSquare = 1e-24F, kMostSquare = 1e36F;

// What a kernel needs to know of a point, over one split of its features. A point that is too large
// for float16 parts has parts of 0 and an infinite threshold, and its `high` is NaN if it has a
// NaN.
template <class Real>
struct alignas(kVectorBytes) PointNorm {
  Real high;  // the squared norm of the first part
  // With two parts, the rest of the squared norm. With one part, the representation error: how far
  // the part is from the centred point.
  Real low;
  Real scale;  // the factor that takes the parts back to the point's units; 0 if they are 0
  // The point's threshold. A squared distance passes the error bound only if it is above the sum of
  // its two points' thresholds. It is just below 0 for a point that is exactly at its centre.
  Real least;
};

// The layout in which gram_parts.hip writes both sides to the workspace. A side is stored only once
// along the batch dimensions that it is broadcast over. Its parts are [entry][point][part][pitch],
// and its norms, if there are any, are [entry][point][split].
struct PartsLayout {
  DType dtype;
  PartFormat format;
  int64_t features, pitch;
  std::array<Points, 2> points;
  Dims<2> batch;
  bool same;         // whether both sides are the same points
  int sampled_side;  // the side that gives the centres and anchors, by default the one with more
                     // points
  std::array<int64_t, 2> entries, parts_at, norms_at;
  int64_t centres, end;  // The centres start the workspace, in the points' type.

  PartsLayout(DType dtype, PartFormat format, int64_t features, std::array<Points, 2> points,
              Dims<2> batch, bool same, int64_t norms_per_point);

  // The batch, with each side's strides in points of the workspace.
  Dims<2> point_strides() const;

  // Whether the points can have anchors, and have enough pairs to pay for them.
  bool suits_anchors(int64_t splits, const Limits& limits) const;
  // Lays out the arrays of `anchors`, if they are planned.
  void reserve(Anchors& anchors, WorkspaceLayout& workspace) const;
};

// The relative error that a float32 distance may have, with room for its final roundings.
inline constexpr float kFloatDistanceError = 9e-6F;

struct PartsRequest {
  int64_t features_per_split;
  float allowed;  // the relative error that a distance may have, which determines PointNorm::least
  // kKeep takes the centres that an earlier launch for the same points left in the workspace.
  enum class Centres : uint8_t { kFind, kKeep, kNone } centres = Centres::kFind;
  // If not null, these hold each side's number of real points in each batch entry. The centres are
  // then not sampled from padding.
  std::array<const int64_t*, 2> lengths{};
  const int* only_if = nullptr;  // If this points to a 0 on the device, no parts are written.
  Anchors anchors{};
};

void launch_parts_for_distances(const PartsLayout& layout, const PartsRequest& request,
                                void* workspace, const Queue& queue);
void launch_parts_for_gradient(const PartsLayout& layout, const Anchors& anchors, void* workspace,
                               const Queue& queue);
// The launches of the parts call this. Null `centres` stand for the origin.
void launch_find_anchors(const PartsLayout& layout, const PartsRequest& request,
                         const void* centres, const Queue& queue);

}  // namespace hipgrad::hip
