// What the plan and the kernels agree on. Plain C++.
#pragma once

#include "hip/common/integer.h"
#include "hip/kernel_sums/kernel_sums.h"

namespace hipgrad::hip::kernel_sums {

inline constexpr int kThreads = 128;
// A batch of this many other points takes the fast path, unless it has a pair to leave out or it
// overflows an online sum.
inline constexpr int kBatch = 16;
// Each lane that walks along a window has this many rows, and loads this many columns at a time.
inline constexpr int kLaneRows = 4, kLaneColumns = 4;
// A block's rows and features, when it sums a window for the gradient of the lengthscales.
inline constexpr int kStretchRows = 64, kStretchFeatures = 32, kStretchThreadRows = 8;

constexpr bool is_gradient(Pass pass) { return pass != Pass::kProduct && pass != Pass::kOnline; }

// How a pass over points finds a pair's exponent.
enum class Path : uint8_t {
  kGeneral,
  kGaussian,  // in one instruction, from the square of the inverse lengthscale
  kScaled,    // like kGeneral, with each difference multiplied by its own scale
};

inline Path path_of(const Problem& problem) {
  const Kernel& kernel = problem.kernel;
  if (problem.window != nullptr) return Path::kGeneral;
  if (kernel.scales_each_feature) return Path::kScaled;
  return kernel.profile == kGaussianProfile && problem.dtype == DType::kFloat32 ? Path::kGaussian
                                                                                : Path::kGeneral;
}

// What a thread keeps in registers. Features and columns are padded with zeros, and a window has no
// features.
struct Registers {
  int features, columns, points;

  static constexpr Registers of(int features, int columns, Pass pass, int real_bytes, Path path) {
    const bool gaussian = path == Path::kGaussian;
    const int padded = features == 0   ? 0
                       : features <= 3 ? 3
                                       : std::max(power_of_two_for(features, 32), 8);
    const int across = columns == 1 ? 1 : columns <= 4 && pass != Pass::kStretch ? 4 : kMostColumns;
    // The other paths need more for their own arithmetic, and for the scales.
    const int most_bytes = gaussian ? 600 : 480 - (path == Path::kScaled ? real_bytes * padded : 0);
    const int bytes =
        real_bytes * (is_gradient(pass) ? 3 * padded + 2 * across : padded + across + 8);
    // More points gain little, and would leave small problems with too few threads.
    const int most_points = real_bytes == 8 ? 2 : gaussian && padded == 3 && across == 1 ? 8 : 4;
    int points = 1;
    while (points < most_points && 2 * points * bytes <= most_bytes) points *= 2;
    return {padded, across, points};
  }
  static Registers of(const Problem& problem) {
    return of(problem.window != nullptr ? 0 : problem.features, problem.columns, problem.pass,
              size_of(problem.dtype), path_of(problem));
  }
};

// Where a pass writes: each array is [split][entry][own point][...], or null.
struct Outputs {
  void *sums, *pulls, *shifts;
};

void launch_visit(const Problem&, const Plan&, const Outputs&, const Queue&);
void launch_window_rows(const Problem&, const Plan&, const Outputs&, const Queue&);

// Merges the splits' shifts and sums into the normalizers of `problem`.
void launch_join(const Problem&, const Outputs& partial, int64_t splits, const Queue&);

void launch_scaled_squares(const ScaledProblem&, const Queue&);
// The partial sums are [split][kStretchThreadRows rows][entry][feature].
void launch_stretches(const ScaledProblem&, const Plan&, void* partials, const Queue&);

}  // namespace hipgrad::hip::kernel_sums
