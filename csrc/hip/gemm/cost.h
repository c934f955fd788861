// Estimates of a product's time on each route but kBoxes, which box_cost.h covers. Plain C++.
//
// An estimate counts the cycles that a call adds to a stream of kernels. Each is a smooth maximum
// of the time that memory takes, the time that the arithmetic takes, and the latency of one block.
// The factors are fitted to the times of 2000 random products on an H100, with M, N and K up to
// 4096, and those of kParts to 700 on an H200. The card's rates come from its tuning.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "hip/gemm/strategies.h"

namespace hipgrad::hip::gemm {

inline constexpr float kNever = std::numeric_limits<float>::infinity();

// floor(x) and ceil(count / size), without a call of the C library.
inline float whole_part(float x) { return static_cast<float>(static_cast<int64_t>(x)); }
inline float groups(float count, float size) {
  const float quotient = count / size, whole = whole_part(quotient);
  return whole < quotient ? whole + 1 : whole;
}

// Resources never overlap perfectly, so the time is above the longest of them. This is their
// 4-norm.
inline float overlapped(float a, float b, float c) {
  const double x = double{a} * a, y = double{b} * b, z = double{c} * c;
  return static_cast<float>(std::sqrt(std::sqrt(x * x + y * y + z * z)));
}

// The time that memory takes to move this many bytes.
float memory_cycles(float bytes, const Limits& limits);
// The time of a kernel that does nothing else.
float streaming_cycles(float bytes, const Limits& limits);
// The time of sum_partials() for this many bytes, which may be 0.
float summing_cycles(float bytes, const Limits& limits);
// The bytes of both operands, the bias and the result.
float least_bytes(const Problem& problem);

// The multiply-adds of a compute unit in a cycle in kParts, or 0 if plans are not to choose it.
float parts_rate(const Limits& limits);
inline constexpr float kLeastPartsCycles = 6900;

float cycles_of(const Problem& problem, const Plan& plan, const Limits& limits);
// The time of both products in one kernel of kTiles, with the sums of their splits.
float tile_gradients_cycles(const Gradients& gradients, const GradientsPlan& plan,
                            const Limits& limits);
// The time of both products in one kernel of kSmall, which may also write a scaled copy.
float small_gradients_cycles(const Gradients& gradients, int entries, bool copies,
                             const Limits& limits);
// Whether BLAS can use its fastest kernels. For half types, those need aligned rows.
bool suits_blas_layout(const Problem& problem);
// Before it calls BLAS, ATen copies the bias to the result, and operands whose batch has several
// strides. blas_cycles() includes this time.
float blas_copy_cycles(const Problem& problem, const Limits& limits);
float blas_cycles(const Problem& problem, Blas blas, const Limits& limits);

}  // namespace hipgrad::hip::gemm
