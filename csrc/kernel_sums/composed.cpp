// Any order of derivative, from ATen and the distances' operators on jets. This is the CPU entry,
// and on a GPU it gives tangents and higher derivatives.
#include <ATen/ops/cat.h>
#include <ATen/ops/maximum.h>

#include "distance/window.h"
#include "kernel_sums/jet.h"
#include "kernel_sums/ops.h"

namespace hipgrad::kernel_sums {
namespace {

using at::Tensor;
using distance::Window;
using hip::kernel_sums::Radius;
using hip::kernel_sums::Terms;

constexpr int64_t kWindowBytes = int64_t{3} << 20;  // of one jet; about a dozen live at once

// The pairs of a window.
class Box {
 public:
  Box(const Call& call, const Window& window)
      : call_(call), window_(window), rows_(window.rows(call.sets[kX]).size(1)) {
    points_ = along_directions([&](const Tensor* set) {
      return at::cat({window.rows(set[kX]), window.columns(set[kY])}, 1);
    });
    squares_ =
        Jet(scale()) * Jet::product(points_, points_, [&](const Tensor& a, const Tensor& b) {
          return a.is_same(b)
                     ? distance::forward_op().call(sides(a), 2, /*squared=*/true, /*save=*/false)[0]
                     : distance::tangent_op().call(sides(a), sides(b), {}, 2, /*squared=*/true) / 2;
        });
  }

  // Raises `levels` to the log of each row's largest weight.
  void raise(const Tensor& levels) const {
    const Terms<Jet> terms = terms_at(squares_);
    const Tensor logs =
        terms.exponent[0] + terms.factor[0].log() + window_.columns(call_.bias).mT();
    const Tensor own = window_.rows(levels);
    own.copy_(at::maximum(own, without_self(logs, -INFINITY)
                                   .nan_to_num(-INFINITY, INFINITY, -INFINITY)
                                   .amax(2, /*keepdim=*/true)));
  }

  void add_to_results() const {
    const auto& results = call_.results;
    const auto add = [&](Operand operand, const Tensor& terms) {
      (operand % 2 == 0 ? window_.rows(results[operand]) : window_.columns(results[operand]))
          .add_(terms);
    };
    const size_t all = (size_t{1} << call_.order()) - 1;
    const auto kept = [&](const Jet& x) {
      return x.mapped([&](const Tensor& part) { return without_self(part, 0); });
    };
    const auto bmm = [](const Tensor& a, const Tensor& b) { return a.bmm(b); };
    const auto transposed = [](const Tensor& a) { return a.mT(); };
    const Jet v = along_directions([&](const Tensor* set) { return window_.columns(set[kV]); });
    const Jet u = call_.is_product()
                      ? Jet()
                      : along_directions([&](const Tensor* set) { return window_.rows(set[kU]); });
    const auto slope = [&](const Jet& squares, const Jet& /*weights*/ = {}) {
      return weighed(squares, &Terms<Jet>::slope);
    };

    if (results[kU].defined() || results[kV].defined()) {
      // Going through the slope keeps the curvature of a smooth kernel at repeated points.
      const Jet weights = kept(squares_.through(
          [&](const Tensor& x) { return weighed(Jet(x), &Terms<Jet>::factor)[0]; }, slope));
      if (results[kU].defined()) add(kU, Jet::product_part(weights, v, all, bmm));
      if (results[kV].defined())
        add(kV, Jet::product_part(weights.mapped(transposed), u, all, bmm));
    }
    if (!results[kX].defined() && !results[kY].defined()) return;
    const Jet grads =
        kept(Jet(scale()) * slope(squares_) * Jet::product(u, v.mapped(transposed), bmm));
    const Tensors pulls =
        sides(Jet::product_part(grads, points_, all, [&](const Tensor& grad, const Tensor& points) {
          return at::cat(distance::backward_op().call(grad, sides(points), {}, 2, /*squared=*/true,
                                                      {true, true}),
                         1);
        }));
    for (const Operand side : {kX, kY}) {
      if (results[side].defined()) add(side, pulls[side]);
    }
  }

 private:
  double scale() const { return 1 / (call_.kernel.lengthscale * call_.kernel.lengthscale); }
  Tensors sides(const Tensor& both) const {
    return {both.slice(1, 0, rows_), both.slice(1, rows_)};
  }

  template <class Part>
  Jet along_directions(Part part) const {
    Jet jet(part(call_.sets.data()));
    for (size_t direction = 0; direction < call_.order(); ++direction)
      jet = {jet, Jet(part(&call_.sets[(direction + 1) * kOperands])), direction};
    return jet;
  }

  Terms<Jet> terms_at(const Jet& squares) const {
    const Jet inverse = squares.rsqrt();
    Terms<Jet> terms;
    hip::kernel_sums::with_profile(call_.kernel.profile, [&]<class Profile>(Profile) {
      terms = Profile::at(Radius<Jet>{squares, squares * inverse, inverse});
    });
    return terms;
  }

  Jet weighed(const Jet& squares, Jet Terms<Jet>::* term) const {
    Terms<Jet> terms = terms_at(squares);
    if (call_.bias.defined()) {
      // A row without terms has the largest shift there is.
      const Tensor shift = window_.rows(call_.shift);
      terms.exponent = terms.exponent + Jet(window_.columns(call_.bias).mT()) +
                       Jet(shift.masked_fill(shift > 1e38, 0) * std::numbers::ln2);
    }
    return terms.*term * terms.exponent.exp();
  }

  Tensor without_self(const Tensor& pairs, double filler) const {
    Tensor whole = pairs.expand(squares_[0].sizes());
    const auto offset = call_.self_offset_from(window_.first_row(), window_.first_column());
    if (!offset) return whole;
    Tensor copy = whole.clone();
    copy.diagonal(*offset, 1, 2).fill_(filler);
    return copy;
  }

  const Call& call_;  // NOLINT(*-ref-data-members): It lives for one window.
  Window window_;
  int64_t rows_;
  Jet points_, squares_;
};

}  // namespace

void compose(const Call& call) {
  const int64_t most = kWindowBytes / call.sets[kX].element_size() >> call.order();
  if (call.is_product() && call.bias.defined()) {
    call.shift.fill_(-INFINITY);
    Window::cover(call.pairs(), most,
                  [&](const Window& window) { Box(call, window).raise(call.shift); });
    call.shift.mul_(-std::numbers::log2e).nan_to_num_(0, 0, 0);
  }
  for (const Tensor& result : call.results) {
    if (result.defined()) result.zero_();
  }
  Window::cover(call.pairs(), most,
                [&](const Window& window) { Box(call, window).add_to_results(); });
}

}  // namespace hipgrad::kernel_sums
