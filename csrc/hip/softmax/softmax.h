// Softmax over any dimensions, masked softmax, cross-entropy and their gradients: the problem, its
// plan and the launcher. Plain C++.
//
// A "row" is the set of elements that are normalised together, however it lies in memory. The
// forward and the backward both reduce each row to a small "summary" (such as its maximum and its
// sum of exponentials), and then apply that summary to each element. The summaries of two parts of
// a row can be joined, which is the online softmax of Milakov and Gimelshein.
#pragma once

#include <array>
#include <optional>

#include "hip/common/box.h"
#include "hip/common/dtype.h"
#include "hip/platform/runtime.h"

namespace hipgrad::hip::softmax {

// kInput is x, or the saved result in a softmax's backward. kOther is the gradient of that result,
// or a mask. An operand that a problem lacks is a copy of
// kInput. kKey has strides but no data: a row's offset in kKey, called its "key", is the row's
// number for a loss, and the query's index under a causal mask.
enum Operand : uint8_t { kInput, kOther, kResult, kKey };
using Space = Dims<4>;

enum class OtherType : uint8_t { kNone, kBool, kLikeInput, kReal };

// The loss kernels hold a class index in 32 bits.
inline constexpr int64_t kMaxClasses = 1 << 30;

// How many numbers of the arithmetic type a loss saves for a row.
constexpr int loss_terms(bool smoothed) { return smoothed ? 5 : 3; }

// Cross-entropy. Its arrays are contiguous, and in the arithmetic type unless they say otherwise.
struct Loss {
  const int64_t* target;  // [rows]
  const void* weight;     // [classes], or null
  int64_t ignore_index;
  double smoothing;
  void* value;  // the loss, or its gradient in the backward
  DType value_dtype;
  bool per_row;  // whether `value` has shape [rows] instead of being a scalar
  void* total;   // for a mean, the sum of the rows' weights; else null
  void* saved;   // [rows][loss_terms], or null if the backward is to compute them again
};

struct Problem {
  bool backward, log;
  bool fast;           // The forward does not subtract the maximum.
  double unscale;      // The backward multiplies the saved result by this to get a softmax.
  double alpha, beta;  // result = alpha * value + beta * result
  // The two types are equal, or else the softmax is float32 and x or its gradient has a half type.
  // A masked backward can also give the float32 gradient of a half-type softmax.
  DType input_dtype, result_dtype;
  OtherType other_type;
  std::array<const void*, 3> data;
  Space reduced, kept;  // the row's dimensions and the others; both merged, and neither empty
  // The fields below need a problem with a single reduced dimension.
  bool masked;
  double scale;  // A masked forward multiplies its input by this.
  bool causal;   // With `masked`, this hides the positions after a row's key.
  std::optional<Loss> loss;
};

struct Plan {
  enum class Strategy : uint8_t {
    kShortRows,
    kRows,
    kColumns,
    kBoxes,
    kThreadRows,
    kTinyRows
  } strategy;
  int threads;  // in a block
  // How many threads share a row. For kColumns it is the number of threads side by side across the
  // rows, and for kThreadRows it is the number of rows that one thread takes.
  int lanes;
  // How many vectors of a row a thread takes. For kBoxes and kThreadRows it counts elements.
  int per_thread;
  int64_t parts = 1;  // how many blocks share a row
  // Whether the blocks that share a row exchange their summaries within a cluster. Otherwise they
  // exchange them through the workspace, between launches.
  bool clustered = false;
  int fold = 1;        // for kColumns: each part of a row has this many summaries (see fold.h)
  int join_lanes = 1;  // how many lanes join a row's summaries between those launches
  bool summaries_by_row = false;  // whether they are stored as [rows][parts], or as [parts][rows]
  // The box of kBoxes. Its reduced dimensions come first, and rows run along its dimension 0.
  Box box;
  // The number of rows. For a softmax on kBoxes, it is rounded up to whole boxes.
  int64_t rows = 0;
  int64_t blocks = 0;
  // The workspace has the summaries of rows that are read twice, and then a loss's partial sums.
  int64_t summaries_bytes = 0, partial_sums = 0;
  int64_t workspace_bytes = 0;
};

Plan plan(const Problem& problem, const Limits& limits);
void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue);

}  // namespace hipgrad::hip::softmax
