// Copies and transposes of any size and alignment, with or without a conversion.
//
// A block takes one box (see common/box.h). The block loads the source's segments into shared
// memory, moves the elements one by one into a second buffer that has the target's layout, and
// stores the target's segments. The kernel is bound by memory bandwidth, or for one-byte elements
// by the moves within shared memory.
#include "hip/common/box_copy.h"
#include "hip/reorder/convert.h"
#include "hip/reorder/strategies.h"

namespace hipgrad::hip::reorder {
namespace {

struct Args {
  StagedOperand source, target;
  BoxItems<2> items;  // in bytes
  BoxGrid<2> grid;
  uint64_t dropped;
};

template <class From, class To>
HIPGRAD_KERNEL(kThreads, 4)
reorder_boxes_kernel(Slice<kThreads> slice, Args args) {
  const Block block = slice.wait_for_previous_kernel();
  const auto corner = args.grid(block.index);
  args.source.load<sizeof(From)>(corner.offset[kSource], corner.counts);
  await_copies();
  block_sync();

  const char* const source = args.source.staged(corner.offset[kSource]);
  char* const target = args.target.staged(corner.offset[kTarget]);
  const auto step = args.items.step;
#pragma unroll 1
  for (int index = threadIdx.x; index < args.items.count(); index += blockDim.x) {
    const auto item = args.items(index, corner.counts);
    const char* from = source + item.offset[kSource];
    char* to = target + item.offset[kTarget];
    // The compiler cannot know that the two buffers do not alias, so this reads a whole batch
    // before it writes any of it.
    const auto move = [&]<int kBatch>() {
      From values[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b)
        values[b] = *reinterpret_cast<const From*>(from + b * step[kSource]);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        *reinterpret_cast<To*>(to + b * step[kTarget]) =
            convert<To>(rounded_to_odd<To>(values[b], args.dropped));
      }
      from += kBatch * step[kSource];
      to += kBatch * step[kTarget];
    };
#pragma unroll 1
    for (int left = item.length; left >= 8; left -= 8) move.template operator()<8>();
    if (item.length & 4) move.template operator()<4>();
    if (item.length & 2) move.template operator()<2>();
    if (item.length & 1) move.template operator()<1>();
  }
  block_sync();
  args.target.store<sizeof(To)>(corner.offset[kTarget], corner.counts);
}

}  // namespace

void launch_boxes(const Plan& plan, const Queue& queue) {
  const Problem& problem = plan.problem;
  const Box& box = plan.box;
  const Staging source = box.staging(kSource), target = box.staging(kTarget);
  const BoxLoop loop = box.loop_along(box.longest_of(box.order_of(kTarget)), {kSource, kTarget},
                                      plan.threads, plan.item_steps);

  // Order the boxes so that those which share cache lines, in the source or in the target, run at
  // the same time.
  std::vector<int> order = box.order_of(kTarget);
  std::ranges::sort(order, {}, [&](int dim) {
    const auto& stride = box.dims()[dim].stride;
    return std::pair(std::min(stride[kSource], stride[kTarget]) * box.extent(dim), dim);
  });
  const Args args{{box, kSource, source},
                  {box, kTarget, target},
                  {box, loop,
                   [&](int dim) {
                     return Array<int, 2>{source.pitch[dim] * problem.element_bytes,
                                          target.pitch[dim] * problem.target_bytes()};
                   }},
                  {box, order},
                  dropped_bits(problem)};
  const Grid grid{box.boxes(), plan.threads, box.shared_bytes(), 1, loop.lanes};
  const auto launch_types = [&]<class From, class To>(Tag<From>, Tag<To>) {
    launch<reorder_boxes_kernel<From, To>>(queue, grid, args);
  };
  if (problem.conversion) return with_conversion(*problem.conversion, launch_types);
  with_bits(problem.element_bytes, [&](auto bits) { launch_types(bits, bits); });
}

}  // namespace hipgrad::hip::reorder
