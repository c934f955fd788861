// Softmax over any dimensions, masked softmax, cross-entropy and their gradients: the problem, its
// plan and the launcher. Plain C++.
//
// A "row" is the set of elements that are normalised together, however it lies in memory. Both
// directions reduce each row to a small summary, and then map each element with that summary. The
// summaries of two parts of a row can be joined, which is the online softmax of Milakov and
// Gimelshein.
#pragma once

#include <array>
#include <optional>

#include "hip/common/box.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::softmax {

// The input is x, or for a softmax's gradient the saved result. The other input is that result's
// gradient, a mask, or the class weights of a smoothed loss. An operand that a problem lacks
// repeats kInput. kKey has strides but no data: its offset is the row's number for a loss, and the
// query's index under a causal mask.
enum Operand : uint8_t { kInput, kOther, kResult, kKey };
using Space = Dims<4>;

enum class OtherType : uint8_t { kNone, kBool, kLikeInput, kReal };

// A position in a row of a loss has 32 bits.
inline constexpr int64_t kMaxClasses = 1 << 30;

// How many numbers of the arithmetic type a loss saves for a row.
constexpr int loss_terms(bool smoothed) { return smoothed ? 5 : 3; }

// Cross-entropy. Its arrays are contiguous, and in the arithmetic type unless they say otherwise.
struct Loss {
  const int64_t* target;  // [rows]
  const void* weight;     // [classes], or null
  int64_t ignore_index;
  double smoothing;
  void* value;  // the loss, or backward its gradient
  DType value_dtype;
  bool per_row;  // whether `value` is [rows], and not one number
  void* total;   // for a mean, the sum of the rows' weights; else null
  void* saved;   // [rows][loss_terms], or null if the backward is to compute them again
};

struct Problem {
  bool backward, log;
  bool fast;           // The forward does not subtract the maximum.
  double unscale;      // The backward multiplies the saved result by this to get a softmax.
  double alpha, beta;  // result = alpha * value + beta * result
  // The same type, or float32 on the softmax's side and a half type on the other.
  DType input_dtype, result_dtype;
  OtherType other_type;
  std::array<const void*, 3> data;
  Space reduced, kept;  // both merged, and neither empty
  // The rest needs a single reduced dimension.
  bool masked;
  double scale;  // A masked forward multiplies its input by this.
  bool causal;   // With `masked`, it hides the positions after a row's key
  std::optional<Loss> loss;
};

struct Plan {
  enum class Strategy : uint8_t { kShortRows, kRows, kColumns, kBoxes, kThreadRows } strategy;
  int threads;  // in a block
  // How many threads share a row. For kColumns it is how many lie across the rows, and for
  // kThreadRows how many rows a thread has.
  int lanes;
  int per_thread;  // how many vectors of a row a thread takes; for the last two, how many elements
  int64_t parts = 1;       // how many blocks share a row
  bool clustered = false;  // Those exchange their summaries in a cluster, or else between kernels.
  // For kBoxes. The reduced dimensions come first, and rows run along the first of those.
  Box box;
  int64_t rows = 0;  // how many rows have summaries in the workspace
  int64_t blocks = 0;
  // The workspace has the summaries of rows that are read twice, and then a loss's partial sums.
  int64_t summaries_bytes = 0, partial_sums = 0;
  int64_t workspace_bytes = 0;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::softmax
