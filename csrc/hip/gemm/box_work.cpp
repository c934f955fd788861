// Describes a product or its gradients by the axes of a box.
#include <algorithm>

#include "hip/gemm/boxes.h"

namespace hipgrad::hip::gemm {
namespace {

// `rows` and `columns` are the axes of the matrix's own dimensions.
BoxInput input_of(const BoxWork& work, const Matrix& matrix, Axis rows, Axis columns,
                  const Limits& limits) {
  BoxInput input{matrix};
  const bool by_rows = work.size[rows] == 1 || (work.size[columns] > 1 && is_k_major(matrix));
  input.lines = by_rows ? rows : columns;
  input.along = by_rows ? columns : rows;
  input.entries = matrix.batch_stride == 0 ? kNoAxis : kEntry;
  input.stride[kEntry] = matrix.batch_stride;
  input.stride[rows] = matrix.row_stride;
  input.stride[columns] = matrix.column_stride;
  input.stride[kNoAxis] = 0;
  if (work.size[input.along] == 1) input.stride[input.along] = 1;
  // A single line is as far from the next as the entries are.
  if (work.size[input.lines] == 1 && input.lines != kNoAxis)
    input.stride[input.lines] = matrix.batch_stride;

  const int bytes = size_of(work.dtype);
  const Extents extents{work.size[kEntry] * work.outer_entries(), work.size[rows],
                        work.size[columns]};
  const auto consists_of = [&](int width) {
    return work.size[input.along] % width == 0 &&
           is_vectorized(matrix, extents, by_rows, width, work.dtype);
  };
  if (limits.copies_async && consists_of(kVectorBytes / bytes)) {
    input.copy = Copy::kVectors;
  } else if (limits.copies_async && (bytes == 8 || consists_of(8 / bytes))) {
    input.copy = Copy::kHalfVectors;
  } else if (limits.copies_async && (bytes == 4 || consists_of(2))) {
    input.copy = Copy::kWords;
  } else {
    input.copy = input.stride[input.along] == 1 ? Copy::kRealigned : Copy::kElements;
  }
  return input;
}

void describe_batch(BoxWork& work, const Problem& problem) {
  int64_t rest = problem.batch;
  for (int dim = kOuterDims - 1; dim >= 0; --dim) {
    const int64_t period = problem.periods[dim];
    work.outer[dim] = period == 0 ? 1 : rest / period;
    rest /= work.outer[dim];
  }
  work.size[kEntry] = rest;
}

}  // namespace

BoxWork::BoxWork(const Problem& problem, const Limits& limits)
    : dtype(problem.dtype),
      size{1, problem.m, problem.n, problem.k, 1},
      products(1),
      alpha(problem.alpha),
      beta(problem.beta) {
  describe_batch(*this, problem);
  inputs[0] = input_of(*this, problem.a, kM, kK, limits);
  inputs[1] = input_of(*this, problem.b, kN, kK, limits);
  if (const Matrix& bias = problem.bias; bias.data != nullptr) {
    // A bias that is broadcast along both axes is staged as a row.
    const bool has_rows = bias.row_stride != 0, has_columns = bias.column_stride != 0 || !has_rows;
    inputs[kThird] =
        input_of(*this, bias, has_rows ? kM : kNoAxis, has_columns ? kN : kNoAxis, limits);
  }
  outputs[0] = {true, problem.result, kEntry, kM, kN, kK, 0, 1};
}

BoxWork::BoxWork(const Gradients& gradients, bool with_bias, const Limits& limits)
    : dtype(gradients.left.dtype),
      size{1, gradients.left.m, gradients.left.k, gradients.left.n, 1},
      products(2),
      alpha(gradients.left.alpha),
      beta(gradients.beta) {
  describe_batch(*this, gradients.left);
  inputs[0] = input_of(*this, gradients.right.a, kK, kM, limits);
  inputs[1] = input_of(*this, gradients.left.b, kK, kN, limits);
  inputs[kThird] = input_of(*this, gradients.left.a, kM, kN, limits);
  inputs[kThird].entries = kEntry;
  outputs[0] = {true, gradients.left.result, kEntry, kM, kK, kN, kThird, 1};
  outputs[1] = {true, gradients.right.result, kEntry, kK, kN, kM, 0, kThird};

  // The bias's gradient has the lines of the incoming gradient as its rows.
  const BiasGradient& bias = gradients.bias;
  const auto kept = [&](Axis axis) {
    return (axis == kM ? bias.sums_rows : bias.sums_columns) ? kNoAxis : axis;
  };
  outputs[kThird] = {with_bias, bias.result, bias.sums_entries ? kNoAxis : kEntry,
                     kept(inputs[kThird].lines), kept(inputs[kThird].along)};
}

bool BoxWork::shares_a_matrix() const {
  const auto is_shared = [&](Axis entries, Axis rows, Axis columns) {
    return entries == kNoAxis && size[kEntry] > 1 && size[rows] > 1 && size[columns] > 1;
  };
  const BoxOutput& bias = outputs[kThird];
  return (bias.exists && is_shared(bias.entries, bias.rows, bias.columns)) ||
         std::ranges::any_of(inputs, [&](const BoxInput& input) {
           return is_shared(input.entries, input.lines, input.along);
         });
}

}  // namespace hipgrad::hip::gemm
