// The k nearest points of a gallery for each query, and their distances' gradients: problems, plans
// and launchers. Plain C++.
#pragma once

#include "hip/distance/distance.h"

namespace hipgrad::hip::neighbours {

using distance::Metric;
using distance::Points;

inline constexpr int kMostNeighbours = 1024;
inline constexpr int64_t kMostPoints = 1 << 30;  // of a gallery, and features of a point

struct Problem {
  enum Operand : uint8_t { kQueries, kGallery, kLengths };

  Metric metric;
  DType dtype;
  int64_t features;
  Points queries, gallery;
  Dims<3> batch;
  const int64_t* lengths;  // If not null, it has the number of real points in each gallery.
  int k;
  bool excludes_self;  // If so, query i leaves out point i + self_offset.
  int64_t self_offset;
  // These are dense. If `unrounded` is not null, it gets the distances too, in real_of(dtype).
  void *distances, *unrounded;
  int64_t* indices;

  int64_t query_count() const { return count_of(batch) * queries.count; }
};

struct Plan {
  // A filter rules out most points without storing their distances. Windows store all, a few at a
  // time.
  enum class Strategy : uint8_t { kDirectFilter, kGramFilter, kWindows } strategy;
  int groups = 0;           // for a filter, into how many the gallery is dealt
  int64_t chunk_tiles = 0;  // for a filter, the tiles of queries whose summaries are held at once
  int64_t workspace_bytes = 0;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

// The gradient of one side.
struct GradientProblem {
  enum Operand : uint8_t { kQueries, kGallery, kResult };

  Metric metric;
  DType dtype;
  int64_t features;
  Points queries, gallery;
  Dims<3> batch;  // The result's strides count its rows, and are 0 where its side was broadcast.
  int k;
  // These are dense. The distances are in real_of(dtype), and null if the metric is a sum.
  const void *grad, *distances;
  const int64_t* indices;
  bool of_gallery;
  void* result;
  int64_t result_rows;

  int64_t query_count() const { return count_of(batch) * queries.count; }
};

struct GradientPlan {
  bool scatters;  // whether several queries may add to one row of the result
  int64_t workspace_bytes;
};

GradientPlan plan(const GradientProblem& problem, const Limits& limits);
void run(const GradientProblem& problem, const GradientPlan& plan, void* workspace,
         const Queue& queue);

}  // namespace hipgrad::hip::neighbours
