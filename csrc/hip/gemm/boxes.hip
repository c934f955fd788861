// Products that are bound by memory, because at least one of M, N and K is short, and their whole
// backward from one read of the incoming gradient. Any sizes, strides and alignment will do.
//
// A block stages a box (boxes.h) in shared memory. Its waves or threads then take the jobs of each
// output (box_jobs.h), and the outputs leave through buffers, in aligned vectors. The block walks
// along one axis, a box at a time. An input that lacks that axis is staged only once, and an output
// that is summed over it is carried in shared memory. If other blocks share an output's sum, each
// writes a partial result, and a second kernel adds those in a fixed order.
//
// A block does not overlap its own phases, so the other blocks of its compute unit keep the memory
// busy meanwhile, as does a prefetch of the next box. With narrow or misaligned lines, or with no
// axis under 32, the kernel is bound by the latency of its instructions, which 16 waves cannot
// hide.
#include <utility>

#include "hip/common/constants.h"
#include "hip/common/sum_partials.h"
#include "hip/gemm/box_bias_gradient.h"
#include "hip/gemm/box_copies.h"

namespace hipgrad::hip::gemm {
namespace {

// The outputs that are written in every step, in the first step, and in the last step, and those
// that have slots. Each has a bit.
struct OutputMasks {
  int always = 0, first = 0, last = 0, slotted = 0;
};

// kProducts is 1 for a product, and 2 for its backward.
template <class T, int kProducts>
struct BoxArgs {
  static constexpr int kOutputs = kProducts == 1 ? 1 : kMostOutputs;

  BoxGrid grid;
  OutputMasks masks;
  Array<InputCopy<T>, kInputs> inputs;
  Array<OutputCopy<T>, kOutputs> outputs;
  Array<BoxProduct<T, kProducts == 1>, kProducts> products;
  BoxBiasGradient<T> bias_gradient;
};

// The loops over the matrices are unrolled, so that their many constants can be operands of the
// instructions. Loading them by a run-time index would double the cost of starting each phase.
template <class T, bool kOnWaves, int kProducts>
HIPGRAD_KERNEL(box_threads(sizeof(T)), box_blocks(sizeof(T)))
gemm_boxes_kernel(Slice<box_threads(sizeof(T))> slice, BoxArgs<T, kProducts> args) {
  const Block block = slice.wait_and_group_by_chiplet();
  constexpr int kOutputs = BoxArgs<T, kProducts>::kOutputs;
  BoxHeader& header = BoxHeader::get();
  if (threadIdx.x < kMatrices) args.grid.describe_first(block);
  block_sync();
  const int steps = uniform(header.steps);
  const int wanted = uniform(header.is_first_along_k) != 0 ? ~0 : ~(1 << kThird);

  int written = 0;
#pragma unroll 1
  for (int step = 0, before = 2, now = 0;; ++step) {
    const int after = 3 - before - now;
    const BoxStep& box = header.ring[now];
    // A step's loads are started before the previous step's outputs are stored.
    if (step < steps) {
#pragma unroll
      for (int index = 0; index < kInputs; ++index) {
        const InputCopy<T>& input = args_in_loop(args).inputs[index];
        if (step == 0 || input.moves())
          input.load(box.parts[input.matrix()], step == 0 || step + 1 == steps);
      }
    }
#pragma unroll
    for (int index = 0; index < kOutputs; ++index) {
      if ((written & 1 << index) != 0)
        args_in_loop(args).outputs[index].store(header.ring[before].parts[kFirstOutput + index]);
    }
    if (step == steps) return;
    if (thread_in_loop() < kMatrices && step + 1 < steps)
      args_in_loop(args).grid.describe_next(header.ring[after], box, step + 1);
    await_copies();
    block_sync();
    if (thread_in_loop() == blockDim.x - 1 && step + 1 < steps) {
#pragma unroll
      for (const InputCopy<T>& input : args_in_loop(args).inputs.item)
        input.prefetch(header.ring[after].parts[input.matrix()]);
    }

    // The outputs that are written from their slots take a second round.
    const OutputMasks& masks = args_in_loop(args).masks;
    written = wanted &
              (masks.always | (step == 0 ? masks.first : 0) | (step + 1 == steps ? masks.last : 0));
    int pending = written | (wanted & masks.last);
#pragma unroll 1
    for (bool from_slots = false; pending != 0; from_slots = true) {
#pragma unroll
      for (int index = 0; index < kOutputs; ++index) {
        if ((pending & 1 << index) == 0) continue;
        const Pass pass = from_slots ? Pass::kFromSlots
                          : (args_in_loop(args).masks.last & 1 << index) != 0 && step > 0
                              ? Pass::kFurtherSums
                              : Pass::kFirstSums;
        const int skew = box.parts[kFirstOutput + index].skew();
        if (index < kProducts) {
          args_in_loop(args).products[index].template run<kOnWaves>(pass, box, skew);
        } else {
          args_in_loop(args).bias_gradient.run(pass, box, skew);
        }
      }
      block_sync();
      pending = from_slots ? 0 : written & args_in_loop(args).masks.slotted;
    }
    before = now;
    now = after;
  }
}

template <class T, int kProducts>
BoxArgs<T, kProducts> box_args(const BoxWork& work, const BoxShape& shape, const BoxLayout& layout,
                               const std::array<void*, kMostOutputs>& partials,
                               const Limits& limits) {
  BoxArgs<T, kProducts> args{{work, shape, layout}};
  const int outputs = work.has_bias_gradient() ? kMostOutputs : kProducts;
  // Each copy, and each output's jobs, start with the wave after the last that had work before.
  int busy = 0;
  const auto take = [&](int threads) {
    return std::exchange(busy, (busy + round_up(threads, limits.wave_size)) % shape.threads);
  };
  const auto placed = [&](CopyGrid grid) {
    grid.first_thread = take(grid.starts());
    return grid;
  };
  // The asynchronous copies go first, so that they are in flight during the others.
  int inputs = 0;
  for (const bool async : {true, false}) {
    for (int index = 0; index < kInputs; ++index) {
      const BoxInput& input = work.inputs[index];
      if (input.matrix.data != nullptr && (input.copy < Copy::kRealigned) == async)
        args.inputs[inputs++] = {work, shape, layout, index,
                                 placed(grid_to_load(work, shape, layout, index))};
    }
  }
  for (int index = 0; index < outputs; ++index) {
    args.outputs[index] = {work, layout, index, placed(grid_to_store(work, shape, layout, index)),
                           partials[index]};
  }
  for (int index = 0; index < outputs; ++index) {
    const BoxLayout::Output& output = layout.outputs[index];
    args.masks.slotted |= output.slotted ? 1 << index : 0;
    (output.carried                        ? args.masks.last
     : index == kThird && shape.walk == kK ? args.masks.first
                                           : args.masks.always) |= 1 << index;
    const int lanes = shape.on_waves && index != kThird ? limits.wave_size : 1;
    const int first = take(output.runs.all() * output.splits * lanes) / lanes;
    if (index == kThird) {
      args.bias_gradient = {work, layout, first};
    } else {
      args.products[index] = {work, shape, layout, index, first};
    }
  }
  return args;
}

}  // namespace

void launch_boxes(const BoxWork& work, const BoxShape& shape, void* workspace, const Queue& queue) {
  const BoxLayout layout(work, shape, queue.limits);
  std::array<void*, kMostOutputs> partials{};
  int64_t used = 0;
  for (int index = 0; index < kMostOutputs; ++index) {
    partials[index] = static_cast<char*>(workspace) + used;
    used += layout.partial_bytes(work, index);
  }
  with_element(work.dtype, [&]<class T>(Tag<T>) {
    const Grid grid{layout.all_blocks(work), shape.threads, layout.bytes};
    with_constant<1, 2>(work.products, [&]<int kProducts>() {
      const auto args = box_args<T, kProducts>(work, shape, layout, partials, queue.limits);
      if constexpr (sizeof(T) == 2) {
        if (shape.on_waves) return launch<gemm_boxes_kernel<T, true, kProducts>>(queue, grid, args);
      }
      launch<gemm_boxes_kernel<T, false, kProducts>>(queue, grid, args);
    });
  });
  for (int index = 0; index < kMostOutputs; ++index) {
    const BoxOutput& output = work.outputs[index];
    if (const int64_t count = layout.outputs[index].partials; count > 1)
      sum_partials({partials[index], count, work.elements_of(output), output.data, work.dtype},
                   queue);
  }
}

}  // namespace hipgrad::hip::gemm
