#include "linear_loss/composed.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "common/function.h"
#include "softmax/loss.h"

namespace hipgrad::linear_loss::composed {
namespace {

using at::ScalarType;
using at::Tensor;

constexpr int64_t kChunkLogits = 1 << 23, kLeastChunkTokens = 32;

Tensor to_if_defined(const Tensor& x, ScalarType dtype) { return x.defined() ? x.to(dtype) : x; }

// The logits of some tokens. `layer` has only those tokens, and is in the working type.
struct Logits {
  Layer layer;
  Tensor values, is_target, lse;

  explicit Logits(Layer part) : layer(std::move(part)) {
    const Settings& settings = layer.settings;
    layer.input = counted(layer, layer.input);
    values = sum_of(layer.input.mm(layer.weight.t()), layer.bias) * settings.scale;
    if (settings.softcap != 0) values = (values / settings.softcap).tanh() * settings.softcap;
    is_target =
        at::arange(layer.weight.sym_size(0), layer.target.options()) == layer.target.unsqueeze(1);
    // Unlike logsumexp(), this gives NaN for an infinite logit, as torch's loss does.
    const Tensor top = values.detach().amax(1, true);
    lse = (values - top).exp().sum(1, true).log() + top;
  }

  Tensor softmax() const { return (values - lse).exp(); }

  // `x` times the logits' derivative by the linear layer's result.
  Tensor chained(const Tensor& x) const {
    const Settings& settings = layer.settings;
    if (settings.softcap == 0) return x * settings.scale;
    return x * (1 - (values / settings.softcap).square()) * settings.scale;
  }

  // The summary with this first column, whose other columns are linear in `x`.
  Tensor summary(const Tensor& first, const Tensor& x) const {
    const Tensor picked = at::where(is_target, x, 0).sum(1, true);
    Tensor weighted = at::zeros_like(picked);
    if (layer.settings.smoothing != 0) {
      const Tensor& w = layer.class_weight;
      weighted = (w.defined() ? at::where(w == 0, 0, x) * w : x).sum(1, true);
    }
    return counted(layer, at::cat({first, picked, weighted}, 1)).to(at::kDouble);
  }

  Tensor gradient(const Tensor& slopes) const {
    Tensor found =
        slopes.narrow(1, 0, 1) * softmax() + at::where(is_target, slopes.narrow(1, 1, 1), 0);
    if (layer.settings.smoothing == 0) return found;
    const Tensor floor = slopes.narrow(1, 2, 1);
    return found + (layer.class_weight.defined() ? floor * layer.class_weight : floor);
  }
};

// Calls `f(logits, rows)` for each chunk, where `rows(x)` gives the chunk's rows of `x` in the
// working type. A layer without tokens has one chunk.
template <class F>
void for_each_chunk(const Layer& layer, ScalarType work, F f) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t tokens = layer.input.sym_size(0).guard_int(__FILE__, __LINE__);
  const int64_t classes = layer.weight.sym_size(0).guard_int(__FILE__, __LINE__);
  const int64_t step = std::max(kChunkLogits / classes, kLeastChunkTokens);
  Layer part = layer;
  for (Tensor* x : {&part.weight, &part.bias, &part.class_weight}) *x = to_if_defined(*x, work);
  for (int64_t first = 0; first < std::max<int64_t>(tokens, 1); first += step) {
    const int64_t count = std::min(step, tokens - first);
    const auto rows = [&](const Tensor& x) { return x.narrow(0, first, count).to(work); };
    part.input = rows(layer.input);
    part.target = layer.target.narrow(0, first, count);
    f(Logits(part), rows);
  }
}

// Collects gradients from the chunks. Only the input's has a row for each token.
class Gradients {
 public:
  Gradients(const Layer& layer, int64_t wanted)
      : dtype_(layer.input.scalar_type()), wanted_(wanted) {}

  // Adds the products of `outer`, which has the shape of the logits, with these two operands.
  void add(const Tensor& outer, const Tensor& input, const Tensor& weight) {
    if (has(wanted_, kInput) && weight.defined()) of_chunk_ = sum_of(of_chunk_, outer.mm(weight));
    if (has(wanted_, kWeight) && input.defined()) weight_ = sum_of(weight_, outer.t().mm(input));
  }

  // The same with the layer's own operands, which also gives the bias a gradient.
  void finish_chunk(const Layer& part, const Tensor& outer) {
    add(outer, part.input, part.weight);
    if (has(wanted_, kBias)) bias_ = sum_of(bias_, outer.sum(0));
    if (has(wanted_, kInput))
      rows_.push_back(counted(part, std::exchange(of_chunk_, {})).to(dtype_));
  }

  PerInput results() const {
    return {rows_.empty() ? Tensor() : at::cat(rows_), to_if_defined(weight_, dtype_),
            to_if_defined(bias_, real_type(dtype_))};
  }

 private:
  ScalarType dtype_;
  int64_t wanted_;
  Tensors rows_;
  Tensor of_chunk_, weight_, bias_;
};

// Apart from the z-loss, a token's loss is its summary times these coefficients.
Tensor coefficients(const Layer& layer, const c10::SymInt& classes) {
  const double smoothing = layer.settings.smoothing;
  const Tensor& w = layer.class_weight;
  const Tensor sharp =
      softmax::row_weights(layer.target, w, classes, layer.ignore_index, at::kDouble) *
      (1 - smoothing);
  const Tensor none = at::zeros_like(sharp);
  if (smoothing == 0) return at::stack({sharp, -sharp, none}, -1);
  const Tensor spread = (w.defined() ? none + w.to(at::kDouble).mean() : none + 1) * smoothing;
  return at::stack({sharp + spread, -sharp, (none - smoothing) / classes}, -1);
}

}  // namespace

Tensor counted(const Layer& layer, const Tensor& x) {
  const Tensor ignored = layer.target == layer.ignore_index;
  return at::where(x.dim() > ignored.dim() ? ignored.unsqueeze(-1) : ignored, 0, x);
}

Tensor slopes(const Layer& layer, const c10::SymInt& classes, const Tensor& summary,
              const Tensor& total) {
  const Tensor of_lse = summary.narrow(-1, 0, 1) * (2 * layer.settings.z_loss);
  const Tensor none = at::zeros_like(of_lse);
  Tensor found = coefficients(layer, classes);
  if (layer.settings.z_loss != 0) found = found + at::cat({of_lse, none, none}, -1);
  return counted(layer, total.defined() ? found / total : found);
}

Tensor losses(const Layer& layer, const c10::SymInt& classes, const Tensor& summary,
              const Tensor& total) {
  Tensor found = (coefficients(layer, classes) * summary).sum(-1);
  if (layer.settings.z_loss != 0)
    found = found + summary.select(-1, 0).square() * layer.settings.z_loss;
  found = counted(layer, found);
  return total.defined() ? softmax::weighted_mean(found, total) : found;
}

Tensor summary(const Layer& layer, ScalarType work) {
  Tensors parts;
  for_each_chunk(layer, work, [&](const Logits& logits, auto /*rows*/) {
    parts.push_back(logits.summary(logits.lse, logits.values));
  });
  return at::cat(parts);
}

PerInput gradients(const Layer& layer, const Tensor& slopes, int64_t wanted, ScalarType work) {
  Gradients found(layer, wanted);
  for_each_chunk(layer, work, [&](const Logits& logits, auto rows) {
    found.finish_chunk(logits.layer,
                       counted(logits.layer, logits.chained(logits.gradient(rows(slopes)))));
  });
  return found.results();
}

Tangents tangents(const Layer& layer, const Tensor& slopes, const PerInput& directions,
                  int64_t wanted) {
  const ScalarType work = real_type(layer.input.scalar_type());
  const Settings& settings = layer.settings;
  const Tensor of_weight = to_if_defined(directions[kWeight], work);
  Tensors summaries;
  Gradients found(layer, wanted);
  for_each_chunk(layer, work, [&](const Logits& logits, auto rows) {
    const Layer& part = logits.layer;
    const Tensor of_input =
        directions[kInput].defined() ? counted(part, rows(directions[kInput])) : Tensor();
    // The tangent of the linear layer's result, and then of the logits.
    Tensor linear = to_if_defined(directions[kBias], work);
    if (of_input.defined()) linear = sum_of(linear, of_input.mm(part.weight.t()));
    if (of_weight.defined()) linear = sum_of(linear, part.input.mm(of_weight.t()));
    const Tensor moved = logits.chained(linear.expand_as(logits.values)), p = logits.softmax();
    const Tensor of_lse = (p * moved).sum(1, true);
    summaries.push_back(logits.summary(of_lse, moved));
    if (wanted == 0) return;

    const Tensor mine = rows(slopes), gradient = logits.gradient(mine);
    Tensor curvature = mine.narrow(1, 0, 1) * p * (moved - of_lse);
    if (settings.softcap != 0) {
      curvature = curvature - gradient * logits.values * linear *
                                  (2 * settings.scale / settings.softcap / settings.softcap);
    }
    found.add(counted(part, logits.chained(gradient)), of_input, of_weight);
    found.finish_chunk(part, counted(part, logits.chained(curvature)));
  });
  return {at::cat(summaries), found.results()};
}

}  // namespace hipgrad::linear_loss::composed
