// The problems, plans and launchers for finding each query's k nearest points in a gallery, and for
// the gradients of their distances. Plain C++.
#pragma once

#include "hip/platform/runtime.h"
#include "hip/points/points.h"

namespace hipgrad::hip::neighbours {

inline constexpr int kMostNeighbours = 1024;
// The limit on the number of points in a gallery, and also on the number of features.
inline constexpr int64_t kMostPoints = 1 << 30;

// What a search ranks by. The angular distances, 1 - cos and -<a, b>, come from inner products.
struct Measure {
  enum Kind : uint8_t { kMinkowski, kCosine, kInnerProduct };

  Kind kind;
  Metric metric;  // p=2 for an angular distance

  bool is_angular() const { return kind != kMinkowski; }
  // Whether the gradient reads the distances.
  bool needs_distances() const { return kind != kInnerProduct && !metric.is_sum(); }
};

struct Problem {
  enum Operand : uint8_t { kQueries, kGallery };

  Measure measure;
  DType dtype;
  int64_t features;
  Points queries, gallery;
  Dims<2> batch;
  // If not null, these hold the number of real gallery points and queries of each batch entry.
  const int64_t *lengths, *query_lengths;
  int k;
  bool excludes_self;  // If set, query i skips gallery point i + self_offset.
  int64_t self_offset;
  // The outputs are contiguous. If `unrounded` is not null, it receives a second copy of the
  // distances, in real_of(dtype).
  void *distances, *unrounded;
  int64_t* indices;

  int64_t query_count() const { return count_of(batch) * queries.count; }
  int wanted() const { return k + (excludes_self ? 1 : 0); }  // the points that a filter must find
};

struct Plan {
  // The filters rule out most points without storing their distances. kChunks stores every
  // distance, one chunk of the distance matrix at a time.
  enum class Strategy : uint8_t {
    kDirectFilter,
    kGramFilter,
    kChunks,
    kInPlaceFilter,
    kDirectKeys
  } strategy;
  // Whether the queries that a filter cannot decide go to matrix cores before the direct keys.
  bool has_gram_keys = false;
  bool has_spans = false;    // for kGramFilter, whether a bound covers a whole span of points
  int groups = 0;            // for a filter, the number of groups that the gallery is divided into
  bool has_anchors = false;  // for kGramFilter
  int64_t chunk_tiles = 0;   // for a filter, the number of query tiles that are searched at once
  int64_t workspace_bytes = 0;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

// The gradient with respect to either the queries or the gallery.
struct GradientProblem {
  enum Operand : uint8_t { kQueries, kGallery, kResult };

  Measure measure;
  DType dtype;
  int64_t features;
  Points queries, gallery;
  // The result's batch strides are in rows, and are 0 along dimensions in which the differentiated
  // operand was broadcast.
  Dims<3> batch;
  int k;
  // These three inputs are contiguous. `distances` is in real_of(dtype), and is null unless the
  // measure needs it.
  const void *grad, *distances;
  const int64_t* indices;
  bool of_gallery;
  void* result;
  int64_t result_rows;

  int64_t query_count() const { return count_of(batch) * queries.count; }
};

struct GradientPlan {
  bool scatters;  // whether several queries may add to one row of the result
  int64_t scatter_bytes, workspace_bytes;
};

GradientPlan plan(const GradientProblem& problem, const Limits& limits);
void run(const GradientProblem& problem, const GradientPlan& plan, void* workspace,
         const Queue& queue);

}  // namespace hipgrad::hip::neighbours
