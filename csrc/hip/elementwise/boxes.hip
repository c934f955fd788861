// Computes the result or the gradients for any sizes, alignment and layouts, with up to two sums.
//
// A block stages the sources of a box in shared memory (see common/box.h). A thread takes one
// "item" at a time, which is a run of elements along one dimension of the box. Targets that are not
// summed are staged too, and stored as vectors. Each sum takes its own pass over the box, with
// items along a summed dimension and an accumulator in shared memory for each item. The block keeps
// the accumulators of one side while it loops over several boxes, and reduces and writes those of
// the other side after each box. The kernel is bound by memory bandwidth, or by instruction
// throughput for half types with two sums.
#include "hip/common/box_copy.h"
#include "hip/elementwise/operands.h"

namespace hipgrad::hip::elementwise {
namespace {

constexpr int kBatch = 4;  // elements that a thread reads before it computes

// One loop over the items of a box. If the pass sums a side, it writes that side's terms to an
// array of accumulators, laid out as [term][kept element].
struct Pass {
  int summed_side = -1;
  int accumulators_at = 0;
  // Each kept element has `terms` accumulators, which a group of lanes adds up.
  int terms = 1, lanes_log2 = 0;
  BoxItems<5> items;            // gives offsets in bytes
  BoxIndexer<int64_t, 1> kept;  // gives a kept element's offset in the gradient
};

struct BoxArgs {
  int passes;
  uint32_t blocks_per_split;
  uint32_t loop_length;  // how many boxes contribute to each element of the first pass's sum
  int per_split;
  Number alpha;
  Array<Reader, 3> readers;
  Array<Sink, 2> sinks;
  Array<Pass, 2> pass;
  Array<StagedOperand, 5> operands;
  BoxGrid<5> grid;
};
static_assert(sizeof(BoxArgs) < 4096, "AMD's limit for the arguments of a kernel");

// Reads a source's elements along an item. A source that is constant along the item is read once.
template <class T>
class Cursor {
 public:
  using Real = RealOf<T>;

  HIPGRAD_DEVICE Cursor(const Reader& reader, Real uniform, const char* first, int step)
      : at_(first), step_(step) {
    if (step != 0) return;
    if (reader.mode != Reader::Mode::kUniform) read<1>(reader);
    const Real constant = reader.mode != Reader::Mode::kUniform ? values_[0] : uniform;
#pragma unroll
    for (Real& value : values_) value = constant;
  }

  template <int kCount>
  HIPGRAD_DEVICE void next(const Reader& reader) {
    if (step_ != 0) read<kCount>(reader);
  }

  HIPGRAD_DEVICE Real operator[](int k) const { return values_[k]; }

 private:
  template <int kCount>
  HIPGRAD_DEVICE void read(const Reader& reader) {
    reader.with_type<T>([&]<class S>(Tag<S>) {
#pragma unroll
      for (int k = 0; k < kCount; ++k)
        values_[k] =
            static_cast<Real>(reader.value_of(*reinterpret_cast<const S*>(at_ + k * step_)));
    });
    at_ += kCount * step_;
  }

  const char* at_;
  int step_;
  Real values_[kBatch] = {};
};

using Corner = BoxGrid<5>::Corner;

// Computes the staged targets, and adds to the accumulators. If `restarts` is set, it overwrites
// the accumulators instead.
template <class Op, class T, bool kBackward>
HIPGRAD_DEVICE void run_pass(const BoxArgs& args, const Pass& pass, const Corner& corner,
                             const Array<RealOf<T>, 3>& uniform, bool restarts) {
  using Real = RealOf<T>;
  constexpr int kSides = kBackward ? 2 : 1;
  const auto alpha = args.alpha.as<Real>();
  const auto step = pass.items.step;
  const int summed_side = kBackward ? pass.summed_side : -1;
  Array<char*, 5> base;
#pragma unroll
  for (int i = 0; i < 5; ++i) base[i] = args.operands[i].staged(corner.offset[i]);

#pragma unroll 1
  for (int index = threadIdx.x; index < pass.items.count(); index += blockDim.x) {
    const auto item = pass.items(index, corner.counts);
    const auto cursor = [&](int source) {
      const Reader& reader = args.readers[source];
      return Cursor<T>(reader, uniform[source], base[source] + item.offset[source],
                       reads<Op, kBackward>(source) ? step[source] : 1);
    };
    Cursor<T> a = cursor(kLeft), b = cursor(kRight), grad = cursor(kGrad);
    Array<char*, 2> targets{base[kLeftTarget] + item.offset[kLeftTarget],
                            base[kRightTarget] + item.offset[kRightTarget]};
    Real sum = 0;
    const auto advance = [&]<int kCount>() {
      if (reads<Op, kBackward>(kLeft)) a.template next<kCount>(args.readers[kLeft]);
      if (reads<Op, kBackward>(kRight)) b.template next<kCount>(args.readers[kRight]);
      if (reads<Op, kBackward>(kGrad)) grad.template next<kCount>(args.readers[kGrad]);
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        const auto value = [&](int k) {
          return evaluate<Op, kBackward>(side, grad[k], a[k], b[k], alpha);
        };
        if (side == summed_side) {
#pragma unroll
          for (int k = 0; k < kCount; ++k) sum += value(k);
        } else if (!kBackward || args.operands[kLeftTarget + side].exists()) {
          with_narrower<T>(args.sinks[side].target.dtype, [&]<class S>(Tag<S>) {
#pragma unroll
            for (int k = 0; k < kCount; ++k) {
              *reinterpret_cast<S*>(targets[side] + k * step[kLeftTarget + side]) =
                  narrow<S>(static_cast<RealOf<S>>(value(k)));
            }
          });
          targets[side] += kCount * step[kLeftTarget + side];
        }
      }
    };
    int left = item.length;
#pragma unroll 1
    for (; left >= kBatch; left -= kBatch) advance.template operator()<kBatch>();
#pragma unroll 1
    for (; left > 0; --left) advance.template operator()<1>();

    if (summed_side < 0) continue;
    const int offset = summed_side == 0 ? item.offset[kLeftTarget] : item.offset[kRightTarget];
    Real& accumulator = *reinterpret_cast<Real*>(dynamic_shared() + pass.accumulators_at + offset);
    accumulator = restarts ? sum : accumulator + sum;
  }
}

// Adds up each kept element's accumulators in a fixed order, and writes the sums from `first` on.
template <class Real>
HIPGRAD_DEVICE void write_sums(const Pass& pass, const Target& target, int64_t first,
                               BoxCounts counts) {
  const auto* accumulators = reinterpret_cast<const Real*>(dynamic_shared() + pass.accumulators_at);
  const int lanes = 1 << pass.lanes_log2, lane = threadIdx.x & (lanes - 1),
            count = pass.kept.count();
#pragma unroll 1
  for (int done = 0; done < count; done += blockDim.x >> pass.lanes_log2) {
    const int element = done + (threadIdx.x >> pass.lanes_log2);
    Real sum = 0;
#pragma unroll 1
    for (int term = element < count ? lane : pass.terms; term < pass.terms; term += lanes)
      sum += accumulators[term * count + element];
    sum = reduce_lanes(sum, lanes, Plus{});
    const auto found = pass.kept(element, counts);
    if (lane == 0 && element < count && found.inside)
      store_any(target.data, target.dtype, first + found.offset[0], sum);
  }
}

template <class Op, class T, bool kBackward>
HIPGRAD_KERNEL(kThreads, sizeof(T) == 8 ? 2 : 4)
elementwise_boxes_kernel(Slice<kThreads> slice, BoxArgs args) {
  const Block block = slice.wait_and_reverse(kBackward);
  using Real = RealOf<T>;
  Array<Real, 3> uniform{};
#pragma unroll
  for (int source = 0; source < 3; ++source) {
    if (reads<Op, kBackward>(source))
      uniform[source] = args.readers[source].template uniform<Real>();
  }
  const uint32_t split = kBackward ? block.index / args.blocks_per_split : 0;
  const uint32_t begin = split * args.per_split;
  const uint32_t first_box =
      kBackward ? (block.index - split * args.blocks_per_split) * args.loop_length + begin
                : block.index;
  const int boxes = kBackward ? count_below(begin, args.loop_length, args.per_split) : 1;

#pragma unroll 1
  for (int done = 0; done < boxes; ++done) {
    const Corner corner = args.grid(first_box + done);
    if (done > 0) block_sync();
#pragma unroll 1
    for (int source = reads<Op, kBackward>(kLeft) ? kLeft : kGrad;
         source <= (kBackward ? kGrad : kRight); ++source) {
      if (args.operands[source].exists())
        args.operands[source].load<1, sizeof(T)>(corner.offset_of(source), corner.counts);
    }
    await_copies();
    block_sync();

#pragma unroll 1
    for (int p = 0; p < (kBackward ? args.passes : 1); ++p) {
      run_pass<Op, T, kBackward>(args, args.pass[p], corner, uniform, p > 0 || done == 0);
    }
    block_sync();

#pragma unroll 1
    for (int target = kLeftTarget; target <= (kBackward ? kRightTarget : kLeftTarget); ++target) {
      if (args.operands[target].exists())
        args.operands[target].store<sizeof(Half), sizeof(T)>(corner.offset_of(target),
                                                             corner.counts);
    }
#pragma unroll 1
    for (int p = done + 1 == boxes ? 0 : 1; kBackward && p < args.passes; ++p) {
      const int side = args.pass[p].summed_side;
      if (side < 0) continue;
      const Sink& sink = args.sinks[side];
      write_sums<Real>(
          args.pass[p], sink.target,
          corner.offset_of(kLeftTarget + side) + (p == 0 ? split * sink.split_stride : 0),
          corner.counts);
    }
  }
}

// Builds the pass that sums `side`, or a purely elementwise pass if that side has no sum. The size
// of the pass's accumulators is added to `shared_bytes`.
Pass pass_of(const Problem& problem, const Plan& plan, const std::array<Staging, 5>& stagings,
             int side, int& shared_bytes, const Limits& limits) {
  constexpr int kItemSteps = 10;  // Starting an item costs as much as computing this many elements.
  const Box& box = plan.box;
  const std::vector<int> summed = indices_of(problem, side, true),
                         kept = indices_of(problem, side, false);
  // Adjacent threads follow the layout of the operand that stages the most bytes.
  const int largest = std::ranges::max({kGrad, kLeftTarget, kRightTarget, kLeft, kRight}, {},
                                       [&](int i) { return stagings[i].bytes; });
  const BoxLoop loop =
      box.loop_along(box.longest_of(summed.empty() ? kept : summed),
                     stagings[largest].bytes > 0 ? std::vector{largest} : std::vector<int>{},
                     plan.threads, kItemSteps);
  Pass pass;
  const int real_bytes = size_of(real_of(problem.dtype));
  std::vector<int> accumulator_pitch(problem.dims.size());
  if (!summed.empty()) {
    for (const int dim : kept) {
      accumulator_pitch[dim] = pass.kept.count() * real_bytes;
      pass.kept.add(box.extent(dim), box.cut_index(dim),
                    {problem.dims[dim].stride[kLeftTarget + side]});
    }
    for (const int dim : summed) {
      accumulator_pitch[dim] = pass.terms * pass.kept.count() * real_bytes;
      pass.terms *= dim == loop.dim ? loop.lanes : box.extent(dim);
    }
    pass.summed_side = side;
    pass.lanes_log2 = log2_of(
        power_of_two_for(std::min(plan.threads / pass.kept.count(), pass.terms), limits.wave_size));
    pass.accumulators_at = std::exchange(shared_bytes, shared_bytes + loop.items * real_bytes);
  }
  pass.items = {box, loop, [&](int dim) {
                  Array<int, 5> bytes{};
                  for (int i = 0; i < 5; ++i)
                    bytes[i] = stagings[i].pitch[dim] * box.operand(i).element_bytes;
                  if (!summed.empty()) bytes[kLeftTarget + side] = accumulator_pitch[dim];
                  return bytes;
                }};
  return pass;
}

}  // namespace

void launch_boxes(const Problem& problem, const Plan& plan, const Sinks& sinks,
                  const Queue& queue) {
  const Box& box = plan.box;
  const int own = plan.side, other = 1 - own;
  std::array<Staging, 5> stagings;
  Array<StagedOperand, 5> operands;
  for (int i = 0; i < 5; ++i) operands[i] = {box, i, stagings[i] = box.staging(i)};
  int shared_bytes = box.shared_bytes();
  const int passes = is_summed(problem, other) ? 2 : 1;
  Array<Pass, 2> pass;
  for (int p = 0; p < passes; ++p)
    pass[p] = pass_of(problem, plan, stagings, p == 0 ? own : other, shared_bytes, queue.limits);

  // The boxes that a block loops over have consecutive numbers.
  std::vector<int> order = indices_of(problem, own, true);
  int64_t loop_length = 1;
  for (const int dim : order) loop_length *= box.boxes_along(dim);
  std::ranges::copy(indices_of(problem, own, false), std::back_inserter(order));
  // Along the dimensions that the other side is summed over, each box has its own partial sums.
  int64_t next_partials = sinks[other].split_stride;
  const auto add_partials = [&](int dim, auto& stride) {
    if (!sums_over(problem, other, problem.dims[dim])) return;
    stride[kLeftTarget + other] = next_partials;
    next_partials *= box.boxes_along(dim);
  };

  const int64_t blocks_per_split = box.boxes() / loop_length;
  const Grid grid{blocks_per_split * plan.splits[own], plan.threads, shared_bytes};
  const BoxArgs args{
      passes,
      static_cast<uint32_t>(blocks_per_split),
      static_cast<uint32_t>(loop_length),
      static_cast<int>(plan.per_split),
      problem.alpha,
      {Reader::of(problem, kLeft), Reader::of(problem, kRight), Reader::of(problem, kGrad)},
      {sinks[0], sinks[1]},
      pass,
      operands,
      {box, order, add_partials}};
  with_kernel_types(problem, [&]<class Op, class T>(Op, Tag<T>) {
    with_flag(problem.backward, [&](auto backward) {
      launch<elementwise_boxes_kernel<Op, T, backward>>(queue, grid, args);
    });
  });
}

}  // namespace hipgrad::hip::elementwise
