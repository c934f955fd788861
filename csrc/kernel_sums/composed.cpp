// Any order of derivative, from ATen and the other families' operators on jets. This is the CPU
// entry, and on a GPU it gives tangents and higher derivatives.
#include <ATen/ops/cat.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/where.h>

#include "distance/window.h"
#include "gemm/ops.h"
#include "kernel_sums/jet.h"
#include "kernel_sums/ops.h"

namespace hipgrad::kernel_sums {
namespace {

using at::Tensor;
using distance::kDifferences;
using distance::Window;
using hip::kernel_sums::Radius;
using hip::kernel_sums::Terms;

constexpr int64_t kWindowBytes = int64_t{3} << 20;  // of one jet; about a dozen live at once

// Unlike ATen's product, it never takes TF32.
Tensor multiply(const Tensor& a, const Tensor& b) {
  return gemm::product_op().call(std::nullopt, a, b, /*beta=*/0, /*alpha=*/1, "hip");
}

Tensor transposed(const Tensor& a) { return a.mT(); }

// For each row, the logarithm of its largest term, and the sum of its terms over that one.
struct Normalizers {
  Tensor levels, sums;

  // A row without terms has a level of -inf, which cannot be subtracted.
  static Tensor finite(const Tensor& levels) { return levels.nan_to_num(0, 0, 0); }
};

// The squared radii of a window's pairs, and the chain rule from them to the points and
// lengthscales.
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

  // The gradients of x, y and the lengthscales, from that of the squares.
  std::array<Jet, 3> pull(const Jet& grads) const {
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

// The pairs of a window, with the first `order` sets of directions.
class Box {
 public:
  Box(const Call& call, const Window& window, size_t order)
      : call_(call),
        window_(window),
        order_(order),
        radii_(call, operand(kX), operand(kY), operand(kL)) {}

  // The online normalizer of Milakov and Gimelshein.
  void add_to(const Normalizers& all) const {
    const Terms<Jet> terms = terms_at(radii_.squares());
    const Tensor exponents = terms.exponent[0] + window_.columns(call_.bias).mT();
    const Tensor levels = window_.rows(all.levels), sums = window_.rows(all.sums);
    const Tensor logs = without_self(exponents + terms.factor[0].log(), -INFINITY);
    const Tensor raised = at::maximum(
        levels, logs.nan_to_num(-INFINITY, INFINITY, -INFINITY).amax(2, /*keepdim=*/true));
    const Tensor shift = Normalizers::finite(raised);
    const Tensor weights =
        at::where(logs == -INFINITY, 0, terms.factor[0] * (exponents - shift).exp());
    sums.mul_((levels - shift).exp()).add_(weights.sum(2, /*keepdim=*/true));
    levels.copy_(raised);
  }

  void add_to_results(const Normalizers& normalizers) const {
    const Operands& results = call_.results;
    const size_t all = (size_t{1} << order_) - 1;
    const auto add = [&](Operand index, const Tensor& terms) {
      if (results[index].defined()) part(index, results[index]).add_(terms);
    };
    // A row without terms takes no part, whatever its incoming gradient is.
    const auto counted = [&](const Tensor& rows) {
      return call_.bias.defined() ? rows.masked_fill(window_.rows(normalizers.sums) == 0, 0) : rows;
    };
    const auto kept = [&](const Jet& x) {
      return x.mapped([&](const Tensor& pairs) { return counted(without_self(pairs, 0)); });
    };
    const auto weighed = [&](const Jet& squares, Jet Terms<Jet>::* term) {
      Terms<Jet> terms = terms_at(squares);
      if (!call_.bias.defined()) return terms.*term * terms.exponent.exp();
      const Jet exponents = terms.exponent + Jet(window_.columns(call_.bias).mT()) +
                            Jet(-Normalizers::finite(window_.rows(normalizers.levels)));
      return terms.*term * exponents.exp() / Jet(window_.rows(normalizers.sums));
    };
    const auto slope = [&](const Jet& squares, const Jet& /*weights*/ = {}) {
      return weighed(squares, &Terms<Jet>::slope);
    };
    const Jet v = operand(kV), u = call_.is_product() ? Jet() : operand(kU).mapped(counted);

    if (results[kU].defined() || results[kV].defined()) {
      // Going through the slope keeps the curvature of a smooth kernel at repeated points.
      const Jet weights = kept(radii_.squares().through(
          [&](const Tensor& x) { return weighed(Jet(x), &Terms<Jet>::factor)[0]; }, slope));
      if (results[kU].defined()) add(kU, Jet::product_part(weights, v, all, multiply));
      if (results[kV].defined())
        add(kV, Jet::product_part(weights.mapped(transposed), u, all, multiply));
    }
    if (!results[kX].defined() && !results[kY].defined() && !results[kL].defined()) return;
    const auto [of_x, of_y, of_l] = radii_.pull(
        kept(slope(radii_.squares()) * Jet::product(u, v.mapped(transposed), multiply)));
    add(kX, of_x[all]);
    add(kY, of_y[all]);
    add(kL, of_l[all]);
  }

 private:
  Tensor part(Operand index, const Tensor& whole) const {
    if (index == kL) return window_.entries(whole);
    return index % 2 == 0 ? window_.rows(whole) : window_.columns(whole);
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
    const auto offset = call_.self_offset_from(window_.first_row(), window_.first_column());
    if (!offset) return whole;
    Tensor copy = whole.clone();
    copy.diagonal(*offset, 1, 2).fill_(filler);
    return copy;
  }

  const Call& call_;  // NOLINT(*-ref-data-members): It lives for one window.
  Window window_;
  size_t order_;
  Radii radii_;
};

}  // namespace

void compose(const Call& given) {
  Call call = given;
  for (size_t first = 0; first < call.sets.size(); first += kOperands) {
    for (const Operand index : {kY, kV})
      call.sets[first + index] = call.shown(call.sets[first + index]);
  }
  const Tensor& x = call.sets[kX];
  const int64_t per_pair = call.scales_each_feature() ? x.size(2) : 1;
  const Window::Bound bound{(kWindowBytes / x.element_size() >> call.order()) / per_pair,
                            call.sets[kV].size(2) / per_pair};

  // The kernels round otherwise, so their normalizers are of no use here.
  Normalizers normalizers;
  if (call.bias.defined()) {
    normalizers = {x.new_full({x.size(0), x.size(1), 1}, -INFINITY),
                   x.new_zeros({x.size(0), x.size(1), 1})};
    Window::cover(call.pairs(), bound,
                  [&](const Window& window) { Box(call, window, 0).add_to(normalizers); });
  }
  if (call.logs.defined()) {
    call.logs.copy_(Normalizers::finite(normalizers.levels) + normalizers.sums.log());
    call.normalizers.zero_();
    return;
  }
  for (const Tensor& result : call.results) {
    if (result.defined()) result.zero_();
  }
  Window::cover(call.pairs(), bound, [&](const Window& window) {
    Box(call, window, call.order()).add_to_results(normalizers);
  });
}

}  // namespace hipgrad::kernel_sums
