// What the plan and the kernels agree on. Plain C++.
#pragma once

#include "hip/common/integer.h"
#include "hip/kernel_sums/kernel_sums.h"

namespace hipgrad::hip::kernel_sums {

inline constexpr int kThreads = 128;
inline constexpr int kBatch = 16;  // other points between two looks at whether care is needed

constexpr bool is_gradient(Pass pass) {
  return pass == Pass::kRowGradient || pass == Pass::kColumnGradient;
}

inline bool has_gaussian_path(const Problem& problem) {
  return problem.kernel.profile == kGaussianProfile && problem.dtype == DType::kFloat32;
}

// What a thread keeps in registers. Features and columns are padded with zeros, and a window has no
// features.
struct Registers {
  int features, columns, points;

  static constexpr Registers of(int features, int columns, Pass pass, int real_bytes,
                                bool gaussian) {
    // The other kernels need more for their own arithmetic.
    const int most_bytes = gaussian ? 600 : 480;
    const int padded = features == 0   ? 0
                       : features <= 3 ? 3
                                       : std::max(power_of_two_for(features, 32), 8);
    const int across = columns == 1 ? 1 : columns <= 4 ? 4 : kMostColumns;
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
              size_of(problem.dtype), has_gaussian_path(problem));
  }
};

// The results of `problem` are [split][entry][own point][...].
void launch_visit(const Problem& problem, const Plan& plan, const Queue& queue);

// Merges the splits' shifts and sums into those of `problem`.
void launch_join(const Problem& problem, const Problem& partial, int64_t splits,
                 const Queue& queue);

}  // namespace hipgrad::hip::kernel_sums
