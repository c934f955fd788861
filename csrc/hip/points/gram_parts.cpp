// The layout of the parts in the workspace, and what matrix cores lose when they sum the parts.
#include "hip/points/gram_parts.h"

#include <cmath>
#include <utility>

#include "hip/platform/tuning.h"

namespace hipgrad::hip {

PartsLayout::PartsLayout(DType dtype, PartFormat format, int64_t features,
                         std::array<Points, 2> points, Dims<2> batch, bool same,
                         int64_t norms_per_point)
    : dtype(dtype),
      format(format),
      features(features),
      pitch(round_up(features, 2 * kVectorBytes / size_of(format.part))),
      points(points),
      batch(std::move(batch)),
      same(same),
      sampled_side(points[0].count > points[1].count ? 0 : 1),
      entries{1, 1},
      end(0) {
  const auto take = [&](int64_t bytes) {
    return std::exchange(end, end + round_up(bytes, kAlignment));
  };
  const int real_bytes = size_of(real_of(dtype));
  bool broadcasts = false;
  for (const auto& dim : this->batch) {
    for (const int side : {0, 1}) entries[side] *= dim.stride[side] == 0 ? 1 : dim.size;
    broadcasts |= (dim.stride[0] == 0) != (dim.stride[1] == 0);
  }
  // The two points of a pair must have the same centre. So if one side is broadcast against the
  // other, the whole batch shares one centre.
  centres = broadcasts ? 1 : entries[0];
  take(centres * pitch * size_of(dtype));
  for (const int side : {0, 1}) {
    const int64_t count = entries[side] * points[side].count;
    const bool repeats = same && side == 1;
    parts_at[side] =
        repeats ? parts_at[0] : take(count * format.count * pitch * size_of(format.part));
    norms_at[side] = repeats ? norms_at[0] : take(count * norms_per_point * 4 * real_bytes);
  }
}

// With one part, the running sum of a b is at most the mean of the two running squared norms.
//
// With two parts, the products a0 b0 of the first parts are summed exactly, except on RDNA. The
// other three products share an accumulator, and |a0| |b1| is at most (r |a0|^2 + |b1|^2 / r) / 2
// for any ratio r. For a feature's own group of 32 features, gram_parts.hip counts only 2/3 of the
// instructions. The factors of 1.5 make up for that in the products that are in the accumulator for
// all of them: a1 b1, and a0 b0 on RDNA.
SumLoss SumLoss::of(PartFormat format, int64_t features, const Limits& limits) {
  const float loss = limits.matrix_sum_loss;
  if (format.count == 1) return {loss, 0, 0};
  // The second part is the remainder of rounding to integers, with a variance of 1/12 for each
  // feature. The first part has a norm of 2^11 to 2^12.
  const float ratio = std::sqrt(static_cast<float>(features) / 12) / 2900;
  const float of_integers = limits.sums_integers_exactly ? 0 : 1.5F * loss;
  return {3 * loss * ratio + of_integers, 3 * loss * (1 / ratio + 1.5F), ratio};
}

bool PartsLayout::suits_anchors(int64_t splits, const Limits& limits) const {
  // With fewer features, some of the lanes that assign a point are idle.
  constexpr int64_t kBusyFeatures = 256;
  const auto [few, many] = std::minmax(points[0].count, points[1].count);
  const int64_t each = features / splits;
  // A point's cross terms may take twice its own bytes.
  return entries[0] == count_of(batch) && entries[1] == entries[0] && many <= INT32_MAX &&
         each * size_of(dtype) >= int64_t{kMostAnchors} * size_of(real_of(dtype)) &&
         few * std::min(each, kBusyFeatures) >= limits.tuning->distance.anchor_point_terms;
}

void PartsLayout::reserve(Anchors& anchors, WorkspaceLayout& workspace) const {
  const int real_bytes = size_of(real_of(dtype));
  if (!anchors.is_planned) return;
  const int64_t layers = entries[0] * anchors.splits;
  workspace.reserve(anchors.counts, layers);
  workspace.reserve(anchors.coordinates, entries[0] * kMostAnchors * pitch, size_of(dtype));
  if (anchors.use != Anchors::Use::kGradient)
    workspace.reserve(anchors.squares, layers * kMostAnchors * kMostAnchors, real_bytes);
  for (int side = 0; side < (same ? 1 : 2); ++side) {
    const int64_t items = layers * points[side].count;
    workspace.reserve(anchors.members[side], items);
    if (anchors.use == Anchors::Use::kDistances)
      workspace.reserve(anchors.cross_terms[side], items * kMostAnchors, 2 * real_bytes);
  }
  if (!same) return;
  anchors.members[1] = anchors.members[0];
  anchors.cross_terms[1] = anchors.cross_terms[0];
}

Dims<2> PartsLayout::point_strides() const {
  Dims<2> dims = batch;
  for (const int side : {0, 1}) {
    int64_t stride = points[side].count;
    for (auto& dim : dims) {
      if (dim.stride[side] != 0) dim.stride[side] = std::exchange(stride, stride * dim.size);
    }
  }
  return dims;
}

}  // namespace hipgrad::hip
