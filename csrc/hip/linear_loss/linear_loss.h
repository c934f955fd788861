// Cross-entropy of a linear layer's logits, a chunk at a time: the problem, its plan and the
// launchers. Plain C++.
//
// A token's loss depends on its logits z only through their Summary. With `slopes` the loss's
// derivatives by that summary, p the softmax and w the class weights, the logits' gradient is
//
//   slopes.lse * p + slopes.picked * one_hot(target) + slopes.weighted * w.
//
// The kernels store a chunk of that gradient in the operands' type, as "terms" that lack a factor
// for each token. Matrix products then turn the terms into the gradients of the input and of the
// weight. The target's term is much the largest, so it is 0 during the first of those products, and
// is added to its result unrounded.
#pragma once

#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::linear_loss {

// It has float64, so that lse - picked keeps its digits for large logits and for small losses.
struct Summary {
  double lse;       // the logsumexp of z
  double picked;    // z at the target
  double weighted;  // the sum of w * z if the loss is smoothed, and otherwise 0
};

// Values of Token::target. A shard of the classes may lack a token's target.
inline constexpr int kNoTarget = -1, kIgnored = -2;

// What the kernels tell each other about a token of the chunk.
struct Token {
  float shift;  // In kTiles, a term is 2^(z log2(e) - shift).
  int target;
  // In kRows, a term is gain * p + floor * w. In kTiles, launch_even_out() multiplies it by `gain`.
  double gain, floor;
  double factor;     // The logits' gradient is this times the terms.
  double at_target;  // the target's gradient, which includes the factor
  bool is_uneven;    // whether launch_even_out() has to change the token's terms
};

// The exponentials of one token's logits in a strip of classes, without the target's, add up to
// sum * e^shift. In kTiles the base is 2.
template <class Real>
struct alignas(2 * sizeof(Real)) Strip {
  Real shift, sum;
};

struct Problem {
  DType dtype;
  int64_t tokens, classes, width;
  bool smoothed;
  double softcap;  // 0 for none
};

// What one pass over the logits computes.
struct Pass {
  // Chunks have all classes, which the summaries and the input's gradient need. Otherwise they have
  // as many tokens as possible, and the pass computes only the gradients of the weight and the
  // bias.
  bool has_all_classes;
  bool has_terms;
  // The sums for this many rows of the weight's gradient stay in memory during the pass.
  int64_t summed_rows = 0;
  bool keeps_logits = false;  // whether all logits stay in memory from the forward to the backward
};

struct Plan {
  // kTiles computes the logits in registers. kRows reads them from a product's result.
  enum class Strategy : uint8_t { kTiles, kRows } strategy;
  bool is_large;            // whether kTiles has the large tile
  int strip;                // how many classes a strip has
  int64_t tokens, classes;  // the most that a chunk has
  // Whether the product for the input's gradient, and that for the weight's, writes the gradient
  // itself and not unrounded sums.
  bool rounds_input = false, rounds_weight = false;
};

// Whether the logits are so small, beside gradients of this size, that the forward should keep
// them.
bool keeps_logits(const Problem& problem, int64_t gradient_bytes);
// How many rows of the weight's gradient should be summed in the pass that computes the input's.
// The other rows need a pass of their own, which computes their logits again.
int64_t early_classes(const Problem& problem, bool keeps_logits);
Plan plan(const Problem& problem, const Pass& pass, const Limits& limits);
// The backward's Chunk::least_unit.
double least_unit(const Problem& problem);

// Rows of terms start at multiples of this many elements, so that they fill whole cache lines.
inline constexpr int kPitchGranule = 64;
// kRows reads its logits in vectors of this many.
inline constexpr int kLogitsVector = 4;

// A range of tokens and of classes. Arrays over tokens start at the chunk's first token, but the
// layer's arrays over classes are whole. Rows of the input and of the weight are aligned vectors.
struct Chunk {
  DType dtype;
  int tokens, first_class, classes, all_classes;
  int64_t width;
  const void *input, *weight;
  int64_t input_pitch, weight_pitch;
  const void *bias, *class_weight;  // in the arithmetic type, or null
  const int64_t* target;
  int64_t ignore_index;
  double scale, softcap;
  Summary *summary, *slopes;

  Token* state;
  void* terms;  // [tokens][pitch], or null
  int pitch;
  void* strips;      // [tokens][strip_count] of Strip, or null if the summaries are known
  double* weighted;  // the same shape, with each strip's share of Summary::weighted, or null
  int strip, strip_count;
  // For kRows, the products of input and weight in the arithmetic type. `logits` has each token's
  // whole vectors, and `last_logits` has the rest.
  const void *logits, *last_logits;
  int logits_pitch;
  // float16 terms are stored in a unit that brings them into their range. The forward's sums over
  // tokens need one `unit` for all tokens. If that is null, each token has a power of two from
  // `least_unit` on. The backward's sums over tokens apply that least unit before they round.
  const double* unit;
  double least_unit;
  const double* largest_class_weight;  // a magnitude; null counts as 1
};

// How the loss follows from the summary.
struct Loss {
  double smoothing, z_loss;
  const double* total;  // the divisor of a mean, or null
  const double* mass;   // the sum of the class weights, or null if they are all 1 or not needed
  void* values;         // [tokens], in the arithmetic type
};

// Whether a token's scaled input may replace its sums, which needs their rows to be aligned.
constexpr bool scaled_input_fits_sums(int64_t width) { return width % 4 == 0; }

// What follows the product for the input's gradient, and precedes that for the weight's. Each array
// is contiguous, and may be null.
struct Between {
  const void* sums;  // terms times weight, in the arithmetic type
  void* gradient;    // the input's
  // If not null, each row of `gradient` is divided by a power of two that brings it into its type's
  // range, and this array receives those powers.
  void* row_scales;
  // Each token's factor without the unit that the sums over tokens apply, and its input times that.
  // Both are in the operands' type.
  void *factors, *scaled_input;
  int64_t scaled_pitch;
};

// result[r][c] = source[r][c] * factors[r * factor_stride] * row_scales[r]. A row whose scale is 0
// becomes zeros. The result may be the source.
struct Scaling {
  DType dtype;
  bool source_is_real;  // whether the source has the arithmetic type
  int64_t rows, width;
  const void* source;
  void* result;
  const void *factors, *row_scales;  // in the arithmetic type; null counts as 1
  int64_t factor_stride;
};

// The forward calls launch_pick(), a strategy, and launch_join(). kRows must have its logits before
// that. `is_shard` allows targets that are none of the classes.
void launch_pick(const Chunk&, bool is_shard, const Queue&);
// Writes the summaries, the losses, their slopes, and the tokens' state. With `has_terms`, kTiles
// has written the terms already.
void launch_join(const Chunk&, const Loss&, bool has_terms, const Queue&);
// The backward instead sets the tokens' state from known summaries and slopes.
void launch_factors(const Chunk&, const Queue&);

// Writes the strips and the terms, unless they are null.
void launch_tiles(const Chunk&, bool is_large, const Queue&);
// Brings the terms of kTiles to one shift for each token, or to Chunk::unit, after launch_join().
void launch_even_out(const Chunk&, const Queue&);
void launch_row_strips(const Chunk&, const Queue&);
void launch_row_terms(const Chunk&, const Queue&);

void launch_between(const Chunk&, const Between&, const Queue&);
// For float16 with all classes, after launch_between(). The gradient's rows are aligned vectors.
void launch_input_product(const Chunk&, void* gradient, const Queue&);
void launch_scaling(const Scaling&, const Queue&);

}  // namespace hipgrad::hip::linear_loss
