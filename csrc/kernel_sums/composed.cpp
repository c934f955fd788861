// Computes derivatives of any order by applying ATen and the other families' operators to jets.
// This is the CPU entry. On a GPU, it computes the tangents and the higher derivatives.
#include <ATen/ops/cat.h>
#include <ATen/ops/maximum.h>

#include <array>
#include <bit>

#include "distance/ops.h"
#include "gemm/ops.h"
#include "kernel_sums/jet.h"
#include "kernel_sums/ops.h"

namespace hipgrad::kernel_sums {
namespace {

using at::Tensor;
using distance::kDifferences;
using hip::kernel_sums::Radius;
using hip::kernel_sums::Terms;

// The size of one jet over a chunk of the pairs. About a dozen such jets are alive at once.
constexpr int64_t kChunkBytes = int64_t{3} << 20;

// Unlike ATen's matrix product, this one never uses TF32.
Tensor multiply(const Tensor& a, const Tensor& b) {
  return gemm::product_op().call(std::nullopt, a, b, /*beta=*/0, /*alpha=*/1, "hip");
}

Tensor transposed(const Tensor& a) { return a.mT(); }

// The state of each row of a logsumexp. `levels` is the logarithm of the row's largest term, and
// `sums` is the sum of its terms divided by that largest term. `derivatives` holds the logsumexp's
// derivatives, as a jet whose value is 0.
struct Normalizers {
  Tensor levels, sums;
  Jet derivatives;

  // A row without terms has a level of -inf. Subtracting that would give NaN, so 0 is used instead.
  static Tensor finite(const Tensor& levels) { return levels.nan_to_num(0, 0, 0); }
};

// Computes the squared radii (squared distances in lengthscales) of a chunk of the pairs, and
// backpropagates from them to the points and lengthscales.
class Radii {
 public:
  Radii(const Call& call, Jet x, Jet y, const Jet& lengthscales)
      : x_(std::move(x)),
        y_(std::move(y)),
        each_feature_(call.scales_each_feature()),
        scales_(call.has_lengthscales() ? Jet(1) / lengthscales : Jet(call.scale())) {
    if (each_feature_) {
      deltas_ = x_.mapped([](const Tensor& a) { return a.unsqueeze(2); }) +
                y_.mapped([](const Tensor& b) { return -b.unsqueeze(1); });
      const Jet scaled = deltas_ * along_features(scales_);
      squares_ = (scaled * scaled).mapped([](const Tensor& a) { return a.sum(3); });
      return;
    }
    const Jet both = points();
    distances_ = Jet::product(both, both, [&](const Tensor& a, const Tensor& b) {
      return a.is_same(b)
                 ? distance::forward_op().call(sides(a), 2, /*squared=*/true, /*save=*/false,
                                               kDifferences)[0]
                 : distance::tangent_op().call(sides(a), sides(b), {}, 2, /*squared=*/true) / 2;
    });
    squares_ = distances_ * scales_ * scales_;
  }

  const Jet& squares() const { return squares_; }

  // Returns the gradients of x, y and the lengthscales, given the gradient of the squared radii.
  std::array<Jet, 3> vjp(const Jet& grads) const {
    const auto summed = [](const Jet& terms, at::IntArrayRef dims) {
      return terms.mapped([&](const Tensor& a) { return a.sum(dims); });
    };
    const auto as_row = [](const Tensor& a) { return a.view({a.size(0), 1, -1}); };
    std::array<Jet, 3> found;
    if (each_feature_) {
      const Jet terms = grads.mapped([](const Tensor& a) { return 2 * a.unsqueeze(3); }) * deltas_;
      found = {summed(terms, 2), Jet(-1) * summed(terms, 1),
               Jet(-1) * summed(terms * along_features(scales_) * deltas_, {1, 2}).mapped(as_row)};
    } else {
      const Jet both = Jet::product(grads, points(), [&](const Tensor& grad, const Tensor& a) {
        return at::cat(distance::backward_op().call(grad, sides(a), {}, 2, /*squared=*/true,
                                                    {true, true}, kDifferences),
                       1);
      });
      found = {both.mapped([&](const Tensor& a) { return sides(a)[0]; }),
               both.mapped([&](const Tensor& a) { return sides(a)[1]; }),
               Jet(-2) * summed(grads * distances_, {1, 2}).mapped(as_row) * scales_};
    }
    for (Jet& each : found) each = each * scales_ * scales_;
    return found;
  }

 private:
  static Jet along_features(const Jet& scales) {
    return scales.mapped([](const Tensor& a) { return a.unsqueeze(1); });
  }
  Jet points() const { return Jet::side_by_side(x_, y_); }
  Tensors sides(const Tensor& both) const {
    return {both.slice(1, 0, x_[0].size(1)), both.slice(1, x_[0].size(1))};
  }

  Jet x_, y_;
  bool each_feature_;
  Jet scales_, deltas_, distances_, squares_;
};

// The computation on one chunk of the pairs, with jets in the call's first `order` directions.
class Box {
 public:
  Box(const Call& call, const Chunk& chunk, size_t order)
      : call_(call),
        chunk_(chunk),
        order_(order),
        radii_(call, operand(kX), operand(kY), operand(kL)) {}

  // Adds this chunk to the rows' normalizers, by the online softmax of Milakov and Gimelshein.
  void add_to_sums(const Normalizers& all) const {
    const Tensor logs = logits()[0], levels = chunk_.rows(all.levels);
    const Tensor raised = at::maximum(levels, logs.amax(2, /*keepdim=*/true));
    const Tensor shift = Normalizers::finite(raised);
    chunk_.rows(all.sums)
        .mul_((levels - shift).exp())
        .add_((logs - shift).exp().sum(2, /*keepdim=*/true));
    levels.copy_(raised);
  }

  // Adds this chunk's share of the logsumexp's derivative along the directions in `set`. A row's
  // softmax weights always sum to 1, so each derivative of the weights sums to 0. But `all` does
  // not yet hold the derivative for `set`, so softmax() does not subtract it, and the sum equals
  // exactly that missing derivative.
  void add_to_derivative(size_t set, const Normalizers& all, const Tensor& derivative) const {
    chunk_.rows(derivative).add_(softmax(all)[set].sum(2, /*keepdim=*/true));
  }

  void add_logsumexp_gradients(const Normalizers& all) const {
    // A row without terms contributes nothing, whatever its incoming gradient is.
    const Tensor empty = chunk_.rows(all.sums) == 0;
    const Jet u =
        operand(kU).mapped([&](const Tensor& rows) { return rows.masked_fill(empty, 0); });
    const Jet weights = softmax(all);
    add_product(kV, weights.mapped(transposed), u);
    if (moves_radii())
      add_gradients(only_where_weighed(u * weights * log_slope(radii_.squares()), weights));
  }

  void add_product_gradients() const {
    const auto weighed = [&](const Jet& squares, Jet Terms<Jet>::* term) {
      const Terms<Jet> terms = terms_at(squares);
      return terms.*term * terms.exponent.exp();
    };
    const auto slope = [&](const Jet& squares, const Jet& /*weights*/ = {}) {
      return weighed(squares, &Terms<Jet>::slope);
    };
    const auto kept = [&](const Jet& x) {
      return x.mapped([&](const Tensor& pairs) { return without_self(pairs, 0); });
    };
    const Jet v = operand(kV), u = call_.is_product() ? Jet() : operand(kU);
    if (call_.results[kU].defined() || call_.results[kV].defined()) {
      // The derivatives come from the profile's slope, and not from differentiating its value
      // through the square root. That keeps a smooth kernel function's second derivative correct
      // where two points coincide.
      const Jet weights = kept(radii_.squares().through(
          [&](const Tensor& x) { return weighed(Jet(x), &Terms<Jet>::factor)[0]; }, slope));
      add_product(kU, weights, v);
      add_product(kV, weights.mapped(transposed), u);
    }
    if (moves_radii())
      add_gradients(
          kept(slope(radii_.squares()) * Jet::product(u, v.mapped(transposed), multiply)));
  }

 private:
  size_t all_directions() const { return (size_t{1} << order_) - 1; }
  bool moves_radii() const {
    return any_defined({call_.results[kX], call_.results[kY], call_.results[kL]});
  }

  void add_product(Operand index, const Jet& a, const Jet& b) const {
    if (call_.results[index].defined())
      part(index, call_.results[index]).add_(Jet::product_part(a, b, all_directions(), multiply));
  }

  // Adds this chunk's terms to the gradients of x, y and the lengthscales. `grads` is the gradient
  // with respect to the squared radii.
  void add_gradients(const Jet& grads) const {
    const auto gradients = radii_.vjp(grads);
    for (size_t next = 0; const Operand index : {kX, kY, kL}) {
      const Tensor terms = gradients.at(next++)[all_directions()];
      if (call_.results[index].defined()) part(index, call_.results[index]).add_(terms);
    }
  }

  Jet log_slope(const Jet& squares) const {
    const Terms<Jet> terms = terms_at(squares);
    return terms.slope / terms.factor;
  }

  // Returns log K + v. The value is -inf for an excluded pair.
  Jet logits() const {
    const auto value = [&](const Tensor& squares) {
      const Terms<Jet> terms = terms_at(Jet(squares));
      return terms.exponent[0] + terms.factor[0].log();
    };
    const Jet logs = radii_.squares().through(
        value, [&](const Jet& squares, const Jet& /*logs*/) { return log_slope(squares); });
    Jet all = logs + operand(kV).mapped(transposed);
    all.set(0, without_self(all[0], -INFINITY));
    return all;
  }

  // The logsumexp's derivatives are subtracted inside the exponent. For a term that dominates its
  // row, they then cancel the logit's derivatives exactly, before the chain rule multiplies
  // derivatives together. This avoids catastrophic cancellation between those products.
  Jet softmax(const Normalizers& all) const {
    const Tensor sums = chunk_.rows(all.sums);
    Jet shift = all.derivatives.mapped([&](const Tensor& x) { return -chunk_.rows(x); });
    shift.set(0, -Normalizers::finite(chunk_.rows(all.levels)));
    const Tensor divisors = sums.masked_fill(sums == 0, 1);
    const Jet weights =
        (logits() + shift).exp().mapped([&](const Tensor& x) { return x / divisors; });
    return only_where_weighed(weights, weights);
  }

  static Jet only_where_weighed(const Jet& pairs, const Jet& weights) {
    const Tensor weightless = weights[0] == 0;
    return pairs.mapped([&](const Tensor& x) { return x.masked_fill(weightless, 0); });
  }

  Tensor part(Operand index, const Tensor& whole) const {
    if (index == kL) return chunk_.entries(whole);
    return index % 2 == 0 ? chunk_.rows(whole) : chunk_.columns(whole);
  }

  Jet operand(Operand index) const {
    Jet jet(part(index, call_.sets[index]));
    for (size_t direction = 0; direction < order_; ++direction)
      jet = {jet, Jet(part(index, call_.sets[(direction + 1) * kOperands + index])), direction};
    return jet;
  }

  Terms<Jet> terms_at(const Jet& squares) const {
    Terms<Jet> terms;
    hip::kernel_sums::with_profile(call_.kernel.profile, [&]<class Profile>(Profile) {
      terms = Profile::at(Radius<Jet>{squares, squares.sqrt(), squares.rsqrt()});
    });
    return terms;
  }

  Tensor without_self(const Tensor& pairs, double filler) const {
    Tensor whole = pairs.expand(radii_.squares()[0].sizes());
    const auto offset = call_.self_offset_from(chunk_.first_row(), chunk_.first_column());
    if (!offset) return whole;
    Tensor copy = whole.clone();
    copy.diagonal(*offset, 1, 2).fill_(filler);
    return copy;
  }

  const Call& call_;  // NOLINT(*-ref-data-members): It lives for one chunk.
  Chunk chunk_;
  size_t order_;
  Radii radii_;
};

// The GPU kernels round the squared distances differently, so this function cannot reuse their
// normalizers, and computes its own.
template <class Sweep>
void compose_logsumexp(const Call& call, const Sweep& sweep) {
  const Tensor& x = call.sets[kX];
  const auto zeros = [&] { return x.new_zeros({x.size(0), x.size(1), 1}); };
  Normalizers all{zeros().fill_(-INFINITY), zeros(), Jet()};
  sweep(0, [&](const Box& box) { box.add_to_sums(all); });
  // Each mixed derivative needs the derivatives along all subsets of its directions. Those subsets
  // have smaller bit masks, so they are computed first.
  const size_t sets = size_t{1} << call.order();
  for (size_t set = 1; set < sets; ++set) {
    const Tensor derivative = zeros();
    sweep(std::bit_width(set),
          [&](const Box& box) { box.add_to_derivative(set, all, derivative); });
    all.derivatives.set(set, derivative);
  }
  if (call.results[kU].defined())
    call.results[kU].copy_(sets > 1 ? all.derivatives[sets - 1]
                                    : Normalizers::finite(all.levels) + all.sums.log());
  if (call.is_product()) call.normalizers.zero_();
  if (any_defined({call.results[kX], call.results[kY], call.results[kV], call.results[kL]}))
    sweep(call.order(), [&](const Box& box) { box.add_logsumexp_gradients(all); });
}

}  // namespace

void compose(const Call& given) {
  Call call = given;
  for (size_t index = 0; index < call.sets.size() && call.log; ++index) {
    const bool of_columns = index % kOperands == kY || index % kOperands == kV;
    if (of_columns && index != kV)
      call.sets[index] = call.sets[index].masked_fill(given.hidden(), 0);
  }
  for (const Tensor& result : call.results) {
    if (result.defined()) result.zero_();
  }
  const Tensor& x = call.sets[kX];
  const int64_t per_pair = call.scales_each_feature() ? x.size(2) : 1;
  const Chunk::Bound bound{(kChunkBytes / x.element_size() >> call.order()) / per_pair,
                           call.sets[kV].size(2) / per_pair};
  // Every sweep uses the same chunks, and so computes bit-identical squared distances.
  const auto sweep = [&](size_t order, const auto& visit) {
    Chunk::cover(call.pairs(), bound, [&](const Chunk& chunk) { visit(Box(call, chunk, order)); });
  };
  if (call.log) return compose_logsumexp(call, sweep);
  sweep(call.order(), [](const Box& box) { box.add_product_gradients(); });
}

}  // namespace hipgrad::kernel_sums
