// Softmax of strided rows that lie side by side in memory, as in a softmax over the channels of an
// NCHW tensor.
//
// One vector spans a "group" of neighbouring rows. A thread loads its group's vector at every few
// positions along the rows, and stages those vectors in shared memory. Consecutive threads go first
// across the rows, so that loads coalesce into whole cache lines, and then along them. Longer rows
// are split over a cluster, and the longest are read twice. Only those may be misaligned (see
// fold.h). The kernel is bound by memory bandwidth.
//
// With 64 KiB of shared memory, holding whole rows may lower occupancy to fewer than 8 waves on a
// compute unit. That costs less than reading the rows twice.
#include "hip/softmax/args.h"
#include "hip/softmax/fold.h"

namespace hipgrad::hip::softmax {
namespace {

struct Columns {
  int across, across_log2;  // how many threads lie side by side across the rows
  int per_thread;
  bool clustered;
  // Many threads may read the same part of a broadcast mask, and asynchronous copies would not keep
  // that in the L1 cache. So such a mask is loaded, and repeated if a group has a single value.
  enum class Mask : uint8_t { kCopied, kLoaded, kRepeated } mask;
  int summaries_at, mailbox_at;  // byte offsets in shared memory, after the staged inputs
  Array<int64_t, 3> stride;      // along a row
  int64_t key_step;              // the key's stride between the rows of a group
  int64_t rows, length;          // after folding
  Fold fold;
  Indexer<4> start;  // gives the operands' offsets for each group of rows
};

// A slot in shared memory. A row's factors overwrite the first of its partial summaries.
template <class Op>
union Slot {
  typename Op::Summary summary;
  typename Op::Factors factors;
};

template <class Op, bool kFolds>
HIPGRAD_KERNEL(kThreads, 3)
softmax_columns_kernel(Slice<kThreads> slice, Args<Op> args, Columns columns) {
  const Block block = slice.wait_and_reverse(args.reversed);
  using Summary = typename Op::Summary;
  constexpr int kWidth = Op::kWidth, kInputs = Op::kInputs;
  using Staged = Vector<typename Op::Input, kWidth>;
  const Op& op = args.op;
  const int tile_rows = columns.across * kWidth;
  auto& mailbox = *reinterpret_cast<Mailbox*>(dynamic_shared() + columns.mailbox_at);
  const bool clustered = !kFolds && columns.clustered;
  if (clustered) mailbox.open(args.parts * tile_rows * sizeof(Summary));

  const int thread = threadIdx.x;
  const uint32_t part = block.index % args.parts;
  const int x = thread & (columns.across - 1), down = kThreads >> columns.across_log2;
  const int64_t first_group = int64_t{block.index / args.parts} * columns.across;
  const bool active = (first_group + x) * kWidth < columns.rows;
  auto start = columns.start(active ? first_group + x : 0);
  const int span = columns.per_thread * down;
  const int64_t first = int64_t{part} * span + (thread >> columns.across_log2);
  const int count = active ? ceil_div(count_below(first, columns.length, span), down) : 0;

  // With folding, the vectors before `begin` and from `end` on are not wholly in their batch entry.
  Fold::Group group{};
  int begin = 0, end = count;
  const auto place_of = [&](int k) {
    return (first + k * down) * columns.stride[kInput] + group.first - group.skew;
  };
  const auto is_inside = [&](int64_t place) {
    return place >= 0 && place < columns.fold.elements();
  };
  if (kFolds && active) {
    group = columns.fold.group_of((first_group + x) * kWidth);
    for (int i = 0; i < 3; ++i) start[i] -= group.skew;
    begin = count > 0 && place_of(0) < 0 ? 1 : 0;
    while (end > begin && !is_inside(place_of(end - 1) + kWidth - 1)) --end;
  }
  const auto for_each_edge = [&](auto f) {
#pragma unroll 1
    for (int k = begin > 0 ? 0 : end; kFolds && k < count; k = std::max(k + 1, end)) f(k);
  };

  // A staged vector is read only by the thread that loaded it, so staging needs no barrier.
  Staged* staged = reinterpret_cast<Staged*>(dynamic_shared()) + thread;
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    const auto* source =
        (i == kInput ? args.input : args.other) + start[i] + first * columns.stride[i];
    if constexpr (kFolds) {
      for_each_edge([&](int k) {
        typename Staged::Values values;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          values[e] = is_inside(place_of(k) + e) ? widen(source[k * down * columns.stride[i] + e])
                                                 : Op::padding()[i];
        }
        staged[(k * kInputs + i) * kThreads] = Staged::of(values);
      });
    }
    source += begin * down * columns.stride[i];
    const auto stage = [&](auto copy) {
#pragma unroll 4
      for (int k = begin; k < end; ++k, source += down * columns.stride[i])
        copy(staged[(k * kInputs + i) * kThreads]);
    };
    const auto mask = Op::kFused && i == kOther ? columns.mask : Columns::Mask::kCopied;
    if (mask == Columns::Mask::kRepeated) {
      stage([&](Staged& slot) { slot = Staged::gather(source, 0); });
    } else if (sizeof(Staged) == kVectorBytes && mask == Columns::Mask::kCopied) {
      stage([&](Staged& slot) { copy_async(&slot, source); });
    } else {
      stage([&](Staged& slot) { slot = Staged::load(source); });
    }
  }
  const auto key_of = [&](int e) { return start[kKey] + e * columns.key_step; };
  int to_target[kWidth];
#pragma unroll
  for (int e = 0; e < kWidth; ++e) to_target[e] = op.target_of(key_of(e)) - static_cast<int>(first);
  await_copies();
  const auto read = [&](int k) {
    const Loaded<Op> vectors{staged[k * kInputs * kThreads],
                             staged[(k * kInputs + kInputs - 1) * kThreads]};
    Array<typename Op::Item, kWidth> items;
#pragma unroll
    for (int e = 0; e < kWidth; ++e)
      items[e] =
          vectors.item(op, e, {static_cast<int>(first) + k * down, to_target[e] == k * down});
    return items;
  };

  // A "layer" is a wave, or `across` threads if that is more. Each layer reduces by shuffles, and
  // writes one partial summary for each of the block's rows. Row e of group x has the index
  // `e * across + x` in the block.
  const int layer_threads = columns.across > kWave ? columns.across : kWave;
  const int layers = kThreads / layer_threads;
  auto* layered = reinterpret_cast<Slot<Op>*>(dynamic_shared() + columns.summaries_at);
  Slot<Op>* from_blocks = layered + layers * tile_rows;
  const auto row_of = [&](int index) {
    return (first_group + (index & (columns.across - 1))) * kWidth + (index >> columns.across_log2);
  };
  const auto join = [&](const Slot<Op>* slots, int parts, int index) {
    Summary summary = slots[index].summary;
    for (int p = 1; p < parts; ++p) summary = op(summary, slots[p * tile_rows + index].summary);
    return summary;
  };

  if (!args.applies_only()) {
    const auto each = [&](auto take) {
#pragma unroll 2
      for (int k = 0; k < count; ++k) {
        const auto items = read(k);
#pragma unroll
        for (int e = 0; e < kWidth; ++e) take(e, items[e]);
      }
    };
    const auto summaries = op.template summarize<kWidth>(each, [&](auto value, auto combine) {
      return reduce_lanes(value, kWave, combine, columns.across);
    });
    if (thread % layer_threads < columns.across) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        layered[thread / layer_threads * tile_rows + e * columns.across + x].summary = summaries[e];
      }
    }
    block_sync();
  }
  if (clustered) {
    Mailbox::await_openings();
    for (int index = thread; index < tile_rows; index += kThreads) {
      const Summary summary = join(layered, layers, index);
      for (uint32_t rank = 0; rank < args.parts; ++rank)
        mailbox.send(rank, &from_blocks[part * tile_rows + index].summary, summary);
    }
    mailbox.receive();
  }

  // Every row that a thread visits here is in the thread's own group, so `active` and key_of()
  // apply to it.
  [[maybe_unused]] typename Args<Op>::Sums sums{};
#pragma unroll 1
  for (int index = thread; index < tile_rows && active; index += kThreads) {
    const int e = index >> columns.across_log2;
    const auto [row, offset] =
        kFolds ? columns.fold.part_of(group, e) : Fold::Part{row_of(index), 0};
    const int64_t key = key_of(e);
    const Summary summary = args.applies_only() ? args.summary(row, key)
                            : clustered         ? join(from_blocks, args.parts, index)
                                                : join(layered, layers, index);
    if (args.phase == Phase::kSummarize) {
      args.summary(row, key, kFolds ? part * columns.fold.fold() + offset : part) = summary;
    } else if constexpr (Op::kWritesResult) {
      layered[index].factors = op.factors(summary, {key, op.target_of(key)});
    } else {
      sums = Plus{}(sums, op.finish(summary, {key, op.target_of(key)}));
    }
  }
  if (args.phase == Phase::kSummarize) return;

  if constexpr (Op::kWritesResult) {
    block_sync();
    typename Op::Factors factors[kWidth];
#pragma unroll
    for (int e = 0; e < kWidth; ++e) factors[e] = layered[e * columns.across + x].factors;
    auto* result = args.result + start[kResult] + first * columns.stride[kResult];
    for_each_edge([&](int k) {
      const auto items = read(k);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (is_inside(place_of(k) + e))
          args.template blend<1>(result + (k * down * columns.stride[kResult] + e),
                                 {op.apply(factors[e], items[e])});
      }
    });
    result += begin * down * columns.stride[kResult];
#pragma unroll 2
    for (int k = begin; k < end; ++k, result += down * columns.stride[kResult]) {
      const auto items = read(k);
      Array<typename Op::Real, kWidth> values;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values[e] = op.apply(factors[e], items[e]);
      args.template blend<kWidth>(result, values);
    }
  } else {
    args.add_up(sums, block);
  }
}

}  // namespace

void launch_columns(const Problem& given, const Plan& plan, Pass pass, const Queue& queue) {
  const Problem problem = folded(given, plan.fold);
  const int width = width_of(problem);
  Space groups = problem.kept;
  const int64_t key_step = groups[0].stride[kKey], mask_step = groups[0].stride[kOther];
  groups[0] = {groups[0].size / width, {width, width * mask_step, width, width * key_step}};
  const auto& stride = problem.reduced[0].stride;
  const int staged_bytes =
      plan.per_thread * inputs_of(problem) * kThreads * width * size_of(problem.input_dtype);
  const int cluster = plan.clustered ? static_cast<int>(plan.parts) : 1;
  const int layers = kThreads / std::max(plan.lanes, queue.limits.wave_size);
  const int slots = (layers + (plan.clustered ? cluster : 0)) * plan.lanes * width;
  const int mailbox_at = staged_bytes + slots * summary_bytes(problem);
  const Grid grid{plan.blocks, kThreads, mailbox_at + (plan.clustered ? kMailboxBytes : 0),
                  cluster};
  const bool shares_other =
      std::ranges::any_of(problem.kept, [](const auto& dim) { return dim.stride[kOther] == 0; });
  const Columns columns{plan.lanes,
                        log2_of(plan.lanes),
                        plan.per_thread,
                        plan.clustered,
                        mask_step == 0 ? Columns::Mask::kRepeated
                        : shares_other ? Columns::Mask::kLoaded
                                       : Columns::Mask::kCopied,
                        staged_bytes,
                        mailbox_at,
                        {stride[kInput], stride[kOther], stride[kResult]},
                        key_step,
                        count_of(problem.kept),
                        problem.reduced[0].size,
                        Fold(given, plan.fold, queue.limits),
                        Indexer<4>(groups, queue.limits)};
  with_op(problem, [&]<class Op>(Op op) {
    static_assert(sizeof(Slot<Op>) == sizeof(typename Op::Summary));
    if constexpr (!Op::kMayBeCausal && !Op::kLoss && sizeof(typename Op::Real) == 4) {
      if (plan.fold > 1)
        return launch<softmax_columns_kernel<Op, true>>(queue, grid,
                                                        Args<Op>(op, given, plan, pass), columns);
    }
    // The plan never chooses this strategy if the two inputs have different types.
    if constexpr (!Op::kRare && std::is_same_v<typename Op::Input, typename Op::Other>)
      launch<softmax_columns_kernel<Op, false>>(queue, grid, Args<Op>(op, given, plan, pass),
                                                columns);
  });
}

}  // namespace hipgrad::hip::softmax
