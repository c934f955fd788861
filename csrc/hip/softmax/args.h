// The arguments that every softmax kernel takes, and the steps that all strategies share.
#pragma once

#include "hip/common/indexer.h"
#include "hip/softmax/held.h"
#include "hip/softmax/with_op.h"

namespace hipgrad::hip::softmax {

static_assert(sizeof(Mailbox) == kMailboxBytes);

template <class Op>
struct Args {
  using Real = typename Op::Real;
  using Result = typename Op::Result;
  using Summary = typename Op::Summary;
  using Sums = Array<Real, 2>;  // the sum of some rows' losses, and the sum of their weights

  Op op;
  Real beta;
  Phase phase;
  bool causal;
  bool reversed;  // whether the blocks run in reverse order, as in a second pass over the data
  uint32_t parts;
  int64_t rows, length;
  int64_t row_stride, part_stride;  // of the summaries
  const typename Op::Input* input;
  const typename Op::Other* other;
  Result* result;
  Summary* summaries;
  Sums* partial_sums;

  Args(const Op& op, const Problem& problem, const Plan& plan, Pass pass)
      : op(op),
        beta(static_cast<Real>(problem.beta)),
        phase(pass.phase),
        causal(problem.causal),
        reversed(pass.phase == Phase::kApply || (problem.backward && pass.phase == Phase::kWhole)),
        parts(static_cast<uint32_t>(plan.parts)),
        rows(plan.rows),
        length(count_of(problem.reduced)),
        row_stride(plan.summaries_by_row ? plan.parts * plan.fold : 1),
        part_stride(plan.summaries_by_row ? 1 : plan.rows),
        input(static_cast<const typename Op::Input*>(problem.data[kInput])),
        other(static_cast<const typename Op::Other*>(problem.data[kOther])),
        result(static_cast<Result*>(const_cast<void*>(problem.data[kResult]))),
        summaries(static_cast<Summary*>(pass.summaries)),
        partial_sums(static_cast<Sums*>(pass.partial_sums)) {}

  // Calls `f` for each input, with the input's pointer, and its Operand as a template argument.
  template <class F>
  HIPGRAD_DEVICE void for_each_input(F f) const {
    f.template operator()<kInput>(input);
    if constexpr (Op::kInputs == 2) f.template operator()<kOther>(other);
  }

  HIPGRAD_DEVICE bool applies_only() const { return Op::kWritesResult && phase == Phase::kApply; }
  HIPGRAD_DEVICE bool is_causal() const { return Op::kMayBeCausal && causal; }
  HIPGRAD_DEVICE bool blends() const { return !Op::kFused && beta != 0; }

  // How many elements of a row a causal mask leaves visible. The others count as padding.
  HIPGRAD_DEVICE int64_t visible(int64_t key) const {
    return is_causal() && key < length ? key + 1 : length;
  }

  // `row` is the row's number in the strategy's own order. A loss indexes its summaries by the key
  // instead, because the key is the same in every strategy.
  HIPGRAD_DEVICE Summary& summary(int64_t row, int64_t key, uint32_t part = 0) const {
    return summaries[(Op::kLoss ? key : row) * row_stride + part * part_stride];
  }

  // Stores `values` at `target`, plus beta times the old contents if the result is blended.
  template <int kSize>
  HIPGRAD_DEVICE void blend(Result* target, typename Vector<Result, kSize>::Values values) const {
    if (!blends()) return Vector<Result, kSize>::of(values).store_global(target);
    const auto old = Vector<Result, kSize>::load(target);
#pragma unroll
    for (int e = 0; e < kSize; ++e) values[e] += beta * old[e];
    Vector<Result, kSize>::of(values).store(target);
  }

  // Writes each wave's partial sums of a loss. Every thread of the loss's forward must call this
  // last, with the sums over the rows that it finished.
  HIPGRAD_DEVICE void add_up(Sums sums, Block block) const {
    if (partial_sums == nullptr) return;
    sums = reduce_lanes<kWave>(sums, Plus{});
    if (threadIdx.x % kWave == 0) partial_sums[block.thread() / kWave] = sums;
  }
};

}  // namespace hipgrad::hip::softmax
