// The CPU entry. It evaluates each formula in float64 with ATen's operators, for one chunk of the
// distance matrix at a time.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_cdist_backward.h>
#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "distance/ops.h"

namespace hipgrad::distance {
namespace {

using at::Tensor;

constexpr int64_t kChunkElements = int64_t{1} << 19;  // 4 MiB for each temporary

// One chunk of the distance matrix as dense tensors. Values for each pair have the shape [...,
// rows, columns], and values for each feature have one more dimension at the end.
class Box {
 public:
  Box(const Call& call, const Chunk& chunk)
      : chunk_(chunk),
        metric_(call.metric),
        a_(chunk.rows(call.points.front()).to(at::kDouble)),
        b_(chunk.columns(call.points.back()).to(at::kDouble)) {
    if (call.is_condensed()) {
      upper_ = at::ones({a_.size(-2), b_.size(-2)}, a_.options().dtype(at::kBool)).triu(1);
    }
  }

  Tensor read(const Tensor& pairs) const {
    Tensor values = chunk_.pairs(pairs).to(at::kDouble);
    if (!upper_.defined()) return values;
    at::DimVector shape(a_.sizes());
    shape.back() = b_.size(-2);
    return at::zeros(shape, a_.options()).masked_scatter_(upper_, values);
  }

  void write(const Tensor& pairs, const Tensor& values) const {
    const Tensor target = chunk_.pairs(pairs);
    target.copy_(upper_.defined() ? values.masked_select(upper_).view(target.sizes()) : values);
  }

  // Adds each pair's `terms` to its row, and subtracts them from its column.
  void spread(const Tensor& terms, const Tensor& row_sums, const Tensor& column_sums) const {
    const Tensor kept = upper_.defined() ? at::where(upper_.unsqueeze(-1), terms, 0) : terms;
    if (row_sums.defined()) add(chunk_.rows(row_sums), kept.sum(-2));
    if (column_sums.defined()) add(chunk_.columns(column_sums), -kept.sum(-3));
  }

  // Does the same as spread() for the terms grad * slope() at p=2, where ATen's backward needs no
  // temporary for each pair and feature.
  void spread_euclidean(const Tensor& grad, const Tensor& row_sums,
                        const Tensor& column_sums) const {
    Tensor divisor = metric_.squared ? grad.new_full(grad.sizes(), 0.5) : distance();
    // ATen's backward skips pairs whose distance is 0, which masks out the pairs that pdist lacks.
    if (upper_.defined()) divisor = at::where(upper_, divisor, 0);
    if (row_sums.defined()) {
      add(chunk_.rows(row_sums), at::_cdist_backward(grad, a_, b_, 2, divisor));
    }
    if (column_sums.defined()) {
      add(chunk_.columns(column_sums), at::_cdist_backward(grad.mT(), b_, a_, 2, divisor.mT()));
    }
  }

  Tensor motion(at::TensorList directions) const {
    return chunk_.rows(directions.front()).to(at::kDouble).unsqueeze(-2) -
           chunk_.columns(directions.back()).to(at::kDouble).unsqueeze(-3);
  }

  Tensor distance() const {
    if (metric_.squared) return delta().square_().sum(-1);
    if (metric_.p == 2) return at::_cdist_forward(a_, b_, 2, int64_t{kDifferences});
    const Tensor size = delta().abs_();
    if (metric_.p == 0) return at::where(size > 0, 1, size).sum(-1);
    if (metric_.p == 1) return size.sum(-1);
    Tensor largest = size.amax(-1);
    if (metric_.is_max()) return largest;
    // As in the kernels, the root is applied as two factors, because for p < 1 the whole root can
    // overflow before it is multiplied by `largest`.
    const Tensor factor =
        (size / largest.unsqueeze(-1)).pow_(metric_.p).sum(-1).pow(0.5 / metric_.p);
    return at::where((largest > 0) & largest.isfinite(), largest * factor * factor, largest);
  }

  // The derivative of each distance with respect to each feature of the pair's difference.
  Tensor slope() const {
    const Tensor difference = delta();
    if (metric_.squared) return 2 * difference;
    if (metric_.p == 1) return difference.sign();
    const Tensor norm = distance().unsqueeze(-1);
    if (metric_.is_max()) return difference.sign() * (difference.abs() == norm);
    const Tensor ratio = at::where(norm == 0, 0, difference / norm);
    return at::where(ratio == 0, 0, ratio.abs().pow_(metric_.p - 1).copysign_(ratio));
  }

  // The second derivative: how slope() changes when the pair's difference moves along `motion`.
  Tensor second_derivative(const Tensor& motion) const {
    const Tensor norm = distance().unsqueeze(-1);
    const Tensor ratio = delta() / norm;
    const Tensor tangent = (slope() * motion).sum(-1, true);
    const Tensor terms =
        (metric_.p - 1) / norm * ratio.abs().pow_(metric_.p - 2) * (motion - ratio * tangent);
    return at::where(metric_.p == 2 ? norm == 0 : (norm == 0) | (ratio == 0), 0, terms);
  }

 private:
  static void add(const Tensor& sums, const Tensor& terms) {
    sums.add_(terms.sum_to_size(sums.sizes()));
  }

  Tensor delta() const { return a_.unsqueeze(-2) - b_.unsqueeze(-3); }

  Chunk chunk_;
  Metric metric_;
  Tensor a_, b_;
  Tensor upper_;  // for pdist, a mask of the pairs above the diagonal
};

// Calls `visit` with chunks whose temporaries have at most kChunkElements elements each.
template <class Visit>
void for_each_box(const Call& call, const Visit& visit) {
  // ATen's kernels for p=2 do not materialize the differences. A chunk then needs one element for
  // each pair, plus the features of its points.
  const bool fused =
      call.metric.p == 2 && call.order() == 0 && (call.grad.defined() || !call.metric.squared);
  const int64_t side =
      std::min({call.points.front().size(-2), call.points.back().size(-2), int64_t{64}});
  const int64_t per_pair = fused ? 1 + call.features() / side : call.features();
  call.for_each_chunk(kChunkElements / per_pair,
                      [&](const Chunk& chunk) { visit(Box(call, chunk)); });
}

void solve_pairs(const Call& call) {
  const size_t sides = call.points.size();
  for_each_box(call, [&](const Box& box) {
    const auto motion = [&](size_t set) {
      return box.motion(call.directions.slice(set * sides, sides));
    };
    const Tensor values = call.order() == 0 ? box.distance()
                          : call.order() == 1
                              ? (box.slope() * motion(0)).sum(-1)
                              : (box.second_derivative(motion(0)) * motion(1)).sum(-1);
    for (const Tensor& result : call.results) {
      if (result.defined()) box.write(result, values);
    }
  });
}

// The derivatives recompute the distances in float64, and do not read the saved distances.
void solve_points(const Call& call) {
  std::array<Tensor, 2> sums;
  for (const size_t side : {0, 1}) {
    if (call.results[side].defined()) sums[side] = at::zeros_like(call.results[side], at::kDouble);
  }
  const Tensor &rows = sums[0], &columns = sums[call.points.size() - 1];
  for_each_box(call, [&](const Box& box) {
    const Tensor grad = box.read(call.grad);
    if (call.order() == 0 && call.metric.p == 2) return box.spread_euclidean(grad, rows, columns);
    const Tensor terms =
        call.order() == 0 ? box.slope() : box.second_derivative(box.motion(call.directions));
    box.spread(grad.unsqueeze(-1) * terms, rows, columns);
  });
  for (const size_t side : {0, 1}) {
    if (sums[side].defined()) call.results[side].copy_(sums[side]);
  }
}

void solve(const Call& call) {
  if (!checks_for(call.points).runs_on_cpu(call.points[0])) return;
  call.grad.defined() ? solve_points(call) : solve_pairs(call);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) { register_entry(m, kCpuEntryKey, solve); }

}  // namespace hipgrad::distance
