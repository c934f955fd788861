// Estimates the shared memory and the time of a shape of kBoxes. Plain C++.
//
// The plan tries dozens of shapes in each call, so these estimates avoid integer division and leave
// out the details of BoxLayout.
#pragma once

#include "hip/gemm/boxes.h"
#include "hip/gemm/cost.h"

namespace hipgrad::hip::gemm {

float estimated_bytes(const BoxWork& work, const BoxShape& shape, const Limits& limits);

// The cost of a shape, apart from its number of steps.
class BoxCost {
 public:
  BoxCost(const BoxWork& work, const BoxShape& shape, const Limits& limits);

  // How many boxes there are along the walk, and how many such walks there are.
  float boxes_along() const { return boxes_[walk_]; }
  float walks() const { return walks_; }

  // The cycles if a block takes `steps` boxes, and `blocks_per_unit` blocks share a compute unit.
  // They are infinite if the partial results would need too much workspace.
  float cycles(float steps, float blocks_per_unit) const;

 private:
  // What a block spends on each step, or once.
  struct Spent {
    float instructions = 0;  // of all its waves
    float chain = 0;         // the instructions that follow each other in its busiest wave
    float bytes = 0;         // that it moves through the L2 cache
  };

  // Adds work for `waves` waves, which take turns if the block has fewer. `overlap` such pieces of
  // work run side by side. `finishing` gets what is spent when an output is complete.
  void add(Spent& spent, float waves, float instructions, float overlap = 1) const;
  void add_load(const BoxInput& input);
  void add_store(int index, Spent& finishing);
  void add_product(const BoxOutput& output, float own_waves, Spent& finishing);
  void add_strips();
  void add_bias_gradient(Spent& finishing);

  const BoxWork* work_;
  const Limits* limits_;
  Axis walk_;
  bool on_waves_;
  float element_, lanes_, waves_, walks_;
  PerAxis<float> extent_{}, boxes_{};
  Spent each_, once_;
  float least_bytes_ = 0;  // of all matrices together
  // The bytes of each output's sums, and how many blocks share each apart from those along the
  // walk.
  std::array<float, kMostOutputs> sum_bytes_{}, sharing_{};
};

}  // namespace hipgrad::hip::gemm
