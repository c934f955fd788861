// The GPU entry: passes over chunks of the logits, in which kernels and matrix products take turns.
#include "common/gpu.h"

#include <ATen/TensorOperators.h>

#include <deque>

#include "common/function.h"
#include "gemm/gpu.h"
#include "hip/common/integer.h"
#include "hip/linear_loss/linear_loss.h"
#include "linear_loss/ops.h"

namespace hipgrad::linear_loss {
namespace {

using at::Tensor;
namespace kernels = hip::linear_loss;

constexpr double kSmallestUnit = 0x1p-120;  // Its inverse is finite in float32.

// Where a pass puts its results. Each may be undefined.
struct Targets {
  Tensor directions, row_scales;  // the input's gradient; without scales, it is complete
  // The gradients of the weight and of the bias, for the first of a chunk's classes. They are
  // unrounded, unless the plan rounds in the product. The terms' padding may have rows too.
  Tensor weight_sums, bias_sums;

  bool has_sums() const { return weight_sums.defined() || bias_sums.defined(); }
};

struct Range {
  int64_t first, count;

  Tensor of(const Tensor& x) const { return x.defined() ? x.narrow(0, first, count) : x; }
};

template <class F>
void for_each_range(int64_t begin, int64_t end, int64_t step, F f) {
  for (int64_t first = begin; first < end; first += step)
    f(Range{first, std::min(step, end - first)});
}

// The first chunk is the short one. Its product for the weight's gradient is bound by memory, and
// only the first does not read the sums.
template <class F>
void for_each_chunk_of_tokens(int64_t tokens, int64_t step, F f) {
  const int64_t rest = tokens % step;
  if (rest > 0) f(Range{0, rest});
  for_each_range(rest, tokens, step, f);
}

template <class T>
T* data_as(const Tensor& x) {
  return static_cast<T*>(const_cast<void*>(data_or_null(x)));
}

kernels::Problem problem_of(const Layer& layer) {
  return {dtype_of(layer.input), layer.input.size(0),           layer.weight.size(0),
          layer.input.size(1),   layer.settings.smoothing != 0, layer.settings.softcap};
}

// The first elements of a buffer, as a contiguous matrix.
Tensor matrix_in(const Tensor& buffer, int64_t rows, int64_t columns) {
  return buffer.narrow(0, 0, rows * columns).view({rows, columns});
}

// `factors` is a scalar, or has a value for each row.
void scale_rows(const Gpu& gpu, const Tensor& result, const Tensor& source, const Tensor& factors,
                const Tensor& row_scales = {}) {
  kernels::launch_scaling({.dtype = dtype_of(result),
                           .source_is_real = source.dtype() != result.dtype(),
                           .rows = source.size(0),
                           .width = source.size(1),
                           .source = source.const_data_ptr(),
                           .result = result.mutable_data_ptr(),
                           .factors = data_or_null(factors),
                           .row_scales = data_or_null(row_scales),
                           .factor_stride = broadcast_stride(factors, -1)},
                          gpu.queue());
}

// One pass, with its workspace.
class Pass {
 public:
  // The rows of the layer's input and weight must be aligned. With `kind.keeps_logits`, the
  // forward puts all logits in `kept`.
  Pass(const Gpu& gpu, const Layer& layer, Tensor summary, Tensor slopes, const Tensor& kept,
       kernels::Pass kind)
      : gpu_(gpu),
        layer_(layer),
        summary_(std::move(summary)),
        slopes_(std::move(slopes)),
        keeps_logits_(kind.keeps_logits),
        plan_(plan(problem_of(layer), kind, gpu.limits())),
        width_(layer.input.size(1)),
        pitch_(hip::round_up(plan_.classes, kernels::kPitchGranule)),
        real_(real_type(layer.input.scalar_type())) {
    state_ = allocate(plan_.tokens * int64_t{sizeof(kernels::Token)}, at::kByte);
    if (kind.has_terms) terms_ = allocate(plan_.tokens * pitch_, layer.input.scalar_type());
    if (!on_tiles())
      logits_ = keeps_logits_ ? kept.view(-1) : allocate(plan_.tokens * plan_.classes, real_);
    if (is_float16() && layer.class_weight.defined())
      largest_class_weight_ = layer.class_weight.abs().amax().to(at::kDouble);
  }

  void forward(const ForwardCall& call, const Targets& targets) {
    const int64_t strips = plan_.tokens * hip::ceil_div(plan_.classes, plan_.strip);
    const bool smoothed = layer_.settings.smoothing != 0;
    const Tensor of_strips = allocate(2 * strips, real_);
    const Tensor weighted = smoothed ? allocate(strips, at::kDouble) : Tensor();
    const Tensor mass =
        smoothed && layer_.class_weight.defined() ? layer_.class_weight.sum(at::kDouble) : Tensor();
    if (is_float16() && targets.has_sums()) unit_ = unit_of_any_slopes(call.total);
    for_each_chunk_of_tokens(layer_.input.size(0), plan_.tokens, [&](Range tokens) {
      kernels::Chunk chunk = describe(tokens, {0, plan_.classes});
      chunk.strips = of_strips.mutable_data_ptr();
      chunk.weighted = data_as<double>(weighted);
      const kernels::Loss loss{layer_.settings.smoothing, layer_.settings.z_loss,
                               data_as<double>(call.total), data_as<double>(mass),
                               tokens.of(call.results[kLoss]).mutable_data_ptr()};
      if (!on_tiles()) write_logits(tokens, {0, plan_.classes});
      launch_pick(chunk, call.is_shard, gpu_.queue());
      on_tiles() ? launch_tiles(chunk, plan_.is_large, gpu_.queue())
                 : launch_row_strips(chunk, gpu_.queue());
      launch_join(chunk, loss, on_tiles(), gpu_.queue());
      if (!terms_.defined()) return;
      (on_tiles() ? kernels::launch_even_out : kernels::launch_row_terms)(chunk, gpu_.queue());
      multiply(chunk, tokens, targets, 1);
    });
    for (const Tensor& sums : {targets.weight_sums, targets.bias_sums}) {
      if (unit_.defined() && sums.defined()) scale_rows(gpu_, sums, sums, unit_.to(real_));
    }
  }

  // Computes `targets` for a range of classes and all tokens, from the summaries and the slopes.
  void backward(Range classes, const Targets& targets) {
    for_each_chunk_of_tokens(layer_.input.size(0), plan_.tokens, [&](Range tokens) {
      kernels::Chunk chunk = describe(tokens, classes);
      chunk.least_unit = least_unit(problem_of(layer_));
      launch_factors(chunk, gpu_.queue());
      if (on_tiles()) {
        launch_tiles(chunk, plan_.is_large, gpu_.queue());
      } else {
        if (!keeps_logits_) write_logits(tokens, classes);
        launch_row_terms(chunk, gpu_.queue());
      }
      multiply(chunk, tokens, targets, chunk.least_unit);
    });
  }

  // Computes the gradients of the weight and of the bias, from the class `begin` on.
  void backward_by_classes(int64_t begin, const Tensor& of_weight, const Tensor& of_bias) {
    const bool rounds_after =
        of_weight.defined() && of_weight.scalar_type() != real_ && !plan_.rounds_weight;
    const Tensor sums = rounds_after ? allocate(plan_.classes * width_, real_) : Tensor();
    for_each_range(begin, layer_.weight.size(0), plan_.classes, [&](Range classes) {
      const Tensor rows =
          rounds_after ? matrix_in(sums, classes.count, width_) : classes.of(of_weight);
      backward(classes, {.weight_sums = rows, .bias_sums = classes.of(of_bias)});
      if (rounds_after) scale_rows(gpu_, classes.of(of_weight), rows, {});
    });
  }

 private:
  bool on_tiles() const { return plan_.strategy == kernels::Plan::Strategy::kTiles; }

  bool is_float16() const { return layer_.input.scalar_type() == at::kHalf; }

  Tensor allocate(int64_t count, at::ScalarType dtype) {
    Tensor buffer = at::empty({count}, layer_.input.options().dtype(dtype));
    counted_.emplace_back(buffer.nbytes());
    return buffer;
  }

  // A value for Chunk::unit before the slopes are known. Without a z-loss, no slope is larger than
  // the largest class weight.
  Tensor unit_of_any_slopes(const Tensor& total) const {
    Tensor largest =
        largest_class_weight_.defined() ? largest_class_weight_ : summary_.new_ones({});
    if (total.defined()) largest = (largest / total.abs()).nan_to_num(0, 0);
    return (largest * (std::abs(layer_.settings.scale) * 0x1p-14)).clamp_min(kSmallestUnit);
  }

  // A chunk's logits, as the whole vectors of each row and the rest. The rest has memory and a
  // product of its own, so that the rows of the others are aligned.
  std::array<Tensor, 2> logits_of(Range tokens, Range classes) const {
    const int64_t rows = keeps_logits_ ? layer_.input.size(0) : tokens.count;
    const int64_t columns = keeps_logits_ ? layer_.weight.size(0) : classes.count;
    const int64_t rest = columns % kernels::kLogitsVector, whole = columns - rest;
    const Tensor first = matrix_in(logits_, rows, whole);
    const Tensor last = matrix_in(logits_.slice(0, rows * whole), rows, rest);
    if (!keeps_logits_) return {first, last};
    return {tokens.of(first).slice(1, classes.first), tokens.of(last)};
  }

  kernels::Chunk describe(Range tokens, Range classes) const {
    kernels::Chunk chunk{.dtype = dtype_of(layer_.input),
                         .tokens = static_cast<int>(tokens.count),
                         .first_class = static_cast<int>(classes.first),
                         .classes = static_cast<int>(classes.count),
                         .all_classes = static_cast<int>(layer_.weight.size(0)),
                         .width = width_,
                         .input = tokens.of(layer_.input).const_data_ptr(),
                         .weight = layer_.weight.const_data_ptr(),
                         .input_pitch = layer_.input.stride(0),
                         .weight_pitch = layer_.weight.stride(0),
                         .bias = data_or_null(layer_.bias),
                         .class_weight = data_or_null(layer_.class_weight),
                         .target = layer_.target.const_data_ptr<int64_t>() + tokens.first,
                         .ignore_index = layer_.ignore_index,
                         .scale = layer_.settings.scale,
                         .softcap = layer_.settings.softcap,
                         .summary = data_as<kernels::Summary>(summary_) + tokens.first,
                         .slopes = data_as<kernels::Summary>(slopes_) + tokens.first,
                         .state = data_as<kernels::Token>(state_),
                         .terms = mutable_or_null(terms_),
                         .pitch = static_cast<int>(pitch_),
                         .strip = plan_.strip,
                         .strip_count = static_cast<int>(hip::ceil_div(classes.count, plan_.strip)),
                         .unit = data_as<double>(unit_),
                         .least_unit = kSmallestUnit,
                         .largest_class_weight = data_as<double>(largest_class_weight_)};
    if (on_tiles()) return chunk;
    // Either part may be empty, and then has no address of its own.
    const auto [first, last] = logits_of(tokens, classes);
    chunk.logits = (first.numel() > 0 ? first : logits_).const_data_ptr();
    chunk.last_logits = last.const_data_ptr();
    chunk.logits_pitch = static_cast<int>(first.stride(0));
    return chunk;
  }

  void write_logits(Range tokens, Range classes) const {
    int64_t first = classes.first;
    for (const Tensor& part : logits_of(tokens, classes)) {
      gemm::write_sums(part, tokens.of(layer_.input),
                       layer_.weight.narrow(0, first, part.size(1)).t(),
                       /*adds=*/false);
      first += part.size(1);
    }
  }

  // Multiplies the chunk's terms with the weight and with the input. `unit` is the part of the
  // terms' unit that the sums over tokens apply.
  void multiply(const kernels::Chunk& chunk, Range tokens, const Targets& targets, double unit) {
    const at::ScalarType dtype = layer_.input.scalar_type();
    const auto provide = [&](Tensor& buffer, bool wanted, int64_t columns, at::ScalarType type) {
      if (wanted && !buffer.defined()) buffer = allocate(plan_.tokens * columns, type);
    };
    const Tensor directions = tokens.of(targets.directions);
    const bool is_direct = directions.defined() && plan_.rounds_input;
    provide(input_sums_, directions.defined() && !is_direct, width_, real_);
    const bool shares = input_sums_.defined() && kernels::scaled_input_fits_sums(width_);
    const int64_t scaled_pitch =
        shares ? width_ * input_sums_.element_size() / layer_.input.element_size()
               : hip::round_up(width_, hip::kVectorBytes);
    if (shares && targets.weight_sums.defined()) scaled_input_ = input_sums_.view(dtype);
    provide(scaled_input_, targets.weight_sums.defined(), scaled_pitch, dtype);
    provide(factors_, targets.has_sums() || is_direct, 1, dtype);
    const Tensor padded = matrix_in(terms_, tokens.count, pitch_);
    const Tensor terms = padded.narrow(1, 0, chunk.classes);
    if (input_sums_.defined())
      gemm::write_sums(matrix_in(input_sums_, tokens.count, width_), terms, layer_.weight, false);
    launch_between(chunk,
                   {data_or_null(input_sums_), is_direct ? nullptr : mutable_or_null(directions),
                    mutable_or_null(tokens.of(targets.row_scales)), mutable_or_null(factors_),
                    mutable_or_null(scaled_input_), scaled_pitch},
                   gpu_.queue());
    if (is_direct && is_float16()) {
      launch_input_product(chunk, directions.mutable_data_ptr(), gpu_.queue());
    } else if (is_direct) {
      gemm::write_sums(directions, terms, layer_.weight, false);
    }
    const bool adds = tokens.first > 0;
    if (const Tensor& sums = targets.weight_sums; sums.defined()) {
      gemm::write_sums(sums, padded.narrow(1, 0, sums.size(0)).t(),
                       matrix_in(scaled_input_, tokens.count, scaled_pitch).narrow(1, 0, width_),
                       adds, unit);
    }
    if (const Tensor& sums = targets.bias_sums; sums.defined()) {
      gemm::write_sums(sums.view({-1, 1}), padded.narrow(1, 0, sums.size(0)).t(),
                       matrix_in(factors_, tokens.count, 1), adds, unit);
    }
  }

  // NOLINTBEGIN(*-ref-data-members): They live for one call.
  const Gpu& gpu_;
  const Layer& layer_;
  // NOLINTEND(*-ref-data-members)
  Tensor summary_, slopes_;
  bool keeps_logits_;
  kernels::Plan plan_;
  int64_t width_, pitch_;
  at::ScalarType real_;
  Tensor state_, terms_, logits_, input_sums_, scaled_input_, factors_;
  Tensor unit_, largest_class_weight_;
  std::deque<DryRun::Temporaries> counted_;
};

Layer with_aligned_rows(Layer layer) {
  for (Tensor* x : {&layer.input, &layer.weight}) *x = gemm::with_aligned_rows(*x);
  return layer;
}

int64_t rows_of(const Tensor& sums) { return sums.defined() ? sums.size(0) : 0; }

void forward_on_gpu(const ForwardCall& call) {
  const auto early = [&](Output output) {
    return is_present(call.results[output]) ? call.results[output] : Tensor();
  };
  const Targets targets{early(kDirections), early(kRowScales), early(kWeightSums),
                        early(kBiasSums)};
  const Gpu gpu(call.layer.input.device());
  const Layer layer = with_aligned_rows(call.layer);
  Pass(gpu, layer, call.results[kSummary], call.results[kSlopes], call.results[kLogits],
       {.has_all_classes = true,
        .has_terms = targets.directions.defined() || targets.has_sums(),
        .summed_rows = rows_of(targets.weight_sums),
        .keeps_logits = is_present(call.results[kLogits])})
      .forward(call, targets);
}

// Computes the input's gradient, which the forward did not, and on the way the sums that fit.
Targets input_gradient(const Gpu& gpu, const Layer& layer, const BackwardCall& call) {
  const at::TensorOptions real = layer.input.options().dtype(real_type(layer.input.scalar_type()));
  const kernels::Problem problem = problem_of(layer);
  kernels::Pass kind{
      .has_all_classes = true, .has_terms = true, .keeps_logits = call.logits.defined()};
  const bool rounds = plan(problem, kind, gpu.limits()).rounds_weight;
  const int64_t rows = rounds ? problem.classes : early_classes(problem, kind.keeps_logits);
  // BLAS is several times faster on whole vectors of terms. The spare rows get the padding's sums.
  const int64_t spare = rounds || layer.input.element_size() > 2 ? 0 : -rows & 7;
  Targets targets{at::empty(layer.input.sizes(), layer.input.options())};
  if (rows > 0 && has(call.wanted, kWeight))
    targets.weight_sums =
        at::empty({rows + spare, problem.width}, rounds ? layer.weight.options() : real);
  if (rows > 0 && has(call.wanted, kBias)) targets.bias_sums = at::empty({rows, 1}, real);
  if (!rounds) kind.summed_rows = rows_of(targets.weight_sums);
  Pass(gpu, layer, call.summary, call.slopes, call.logits, kind)
      .backward({0, problem.classes}, targets);
  targets.weight_sums = Range{0, rows}.of(targets.weight_sums);
  return targets;
}

PerInput backward_on_gpu(const BackwardCall& call) {
  const Gpu gpu(call.layer.input.device());
  Targets early{call.directions, call.row_scales, call.weight_sums, call.bias_sums};
  Tensor grad = call.grad;
  bool owns = call.donates;
  std::optional<Layer> aligned;
  const auto layer = [&]() -> const Layer& {
    return aligned ? *aligned : aligned.emplace(with_aligned_rows(call.layer));
  };
  PerInput found;
  if (has(call.wanted, kInput) && early.directions.defined()) {
    found[kInput] =
        owns ? early.directions : at::empty(early.directions.sizes(), early.directions.options());
    scale_rows(gpu, found[kInput], early.directions, grad, early.row_scales);
  } else if (has(call.wanted, kInput)) {
    early = input_gradient(gpu, layer(), call);
    found[kInput] = early.directions;
    grad = Tensor();
    owns = true;
  }

  // The classes below `done` have their gradients from the early sums.
  const int64_t classes = call.layer.weight.size(0);
  int64_t done = classes;
  for (const Input input : {kWeight, kBias}) {
    if (!has(call.wanted, input)) continue;
    const Tensor& like = input == kWeight ? call.layer.weight : call.layer.bias;
    const Tensor& sums = input == kWeight ? early.weight_sums : early.bias_sums;
    const bool stays = owns && rows_of(sums) == classes && sums.dtype() == like.dtype();
    found.at(input) = stays ? sums.view(like.sizes()) : at::empty(like.sizes(), like.options());
    done = std::min(done, rows_of(sums));
    if (!sums.defined()) continue;
    if (!stays || grad.defined()) scale_rows(gpu, found.at(input), sums, grad);
    if (owns && !stays) sums.set_();  // The next pass needs this memory.
  }
  if (done < classes) {
    Pass(gpu, layer(), call.summary, call.slopes, call.logits,
         {.has_all_classes = false, .has_terms = true, .keeps_logits = call.logits.defined()})
        .backward_by_classes(done, found[kWeight], found[kBias]);
  }
  return found;
}

Early early_on_gpu(const Layer& layer, bool summed) {
  const bool has_kernels =
      layer.input.is_cuda() || target().is_emulated() || DryRun::is_for_another_card();
  if (!has_kernels) return {0, 0};
  const int64_t of_input = needs_grad(layer.input) ? 1 << kInput : 0;
  const int64_t of_layer =
      (needs_grad(layer.weight) ? 1 << kWeight : 0) | (needs_grad(layer.bias) ? 1 << kBias : 0);
  if ((of_input | of_layer) == 0) return {0, 0};
  // A compiler may leave the number of tokens open, and that should not need a guard.
  constexpr int64_t kManyTokens = 1 << 14;
  const std::optional<int64_t> tokens = layer.input.sym_size(0).maybe_as_int();
  const kernels::Problem problem{.dtype = dtype_of(layer.input),
                                 .tokens = tokens.value_or(kManyTokens),
                                 .classes = layer.weight.sym_size(0).guard_int(__FILE__, __LINE__),
                                 .width = layer.weight.sym_size(1).guard_int(__FILE__, __LINE__)};
  const int64_t rows =
      (of_input != 0 ? problem.tokens : 0) + (has(of_layer, kWeight) ? problem.classes : 0);
  if (tokens && keeps_logits(problem, rows * problem.width * layer.input.element_size()))
    return {1 << kKeepsLogits, 0};
  // A sum over tokens can be scaled later only if all tokens get the same incoming gradient.
  if (!summed || of_layer == 0 || !allows_early_sums(layer)) return {of_input, 0};
  const int64_t classes = early_classes(problem, /*keeps_logits=*/false);
  return {of_input | (classes > 0 ? of_layer : 0), classes};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipgrad, m) {
  choose_early = early_on_gpu;
  register_entry(m, kernel_key(), {forward_on_gpu, backward_on_gpu});
}

}  // namespace hipgrad::linear_loss
