// Softmax of rows of any length, stride and alignment, and of operands in different layouts.
//
// A block takes one box (see common/box.h), which holds some rows, or a part of each. The block
// stages the inputs in shared memory, a few lanes process each row there, and the result is stored
// in the order of its own layout. Short rows stay in registers between the reduction and the
// computation of their results. Longer rows are read from shared memory twice, and the longest need
// a cluster or two launches. The kernel is bound by memory bandwidth, and for half types it is also
// close to the limit of instruction throughput.
#include <numeric>

#include "hip/common/box_copy.h"
#include "hip/softmax/args.h"

namespace hipgrad::hip::softmax {
namespace {

struct Boxes {
  int lanes_log2, per_thread;
  int extent, cut_index;  // the box's extent and cut index along the rows
  bool clustered;
  Divider by_parts;
  int exchange_at;         // the offset in shared memory of what exchange_bytes() counts
  Array<int, 3> pitch;     // the bytes from one element of a row to the next
  BoxIndexer<int, 4> row;  // gives a row's offset in each operand, in bytes
  // If several dimensions are reduced, a row consists of several "lines" along the first. This
  // gives a line's offset in each operand, in bytes.
  BoxIndexer<int, 3> line;
  BoxIndexer<int64_t, 1> key;
  Array<StagedOperand, 4> operands;  // For a loss, the targets are staged as kKey.
  BoxGrid<4> grid;

  HIPGRAD_DEVICE Mailbox& mailbox() const {
    return *reinterpret_cast<Mailbox*>(dynamic_shared() + exchange_at + kVectorBytes);
  }
};

// One lane's elements of a row in shared memory, from some position on.
template <class Op>
struct Cursor {
  using Result = typename Op::Result;

  Array<char*, 3> at;
  Array<int, 3> step;
  // How many elements the lane has left.
  int left;
  int visible = 0;  // how many of the remaining elements a causal mask leaves visible
  int target = -1;  // which of the remaining elements is the row's target, if any
  // The next element's place in its row, and the step to the one after.
  int position = 0, lanes = 0;

  template <class T>
  HIPGRAD_DEVICE typename Op::Real element(int operand, int k) const {
    return widen(*reinterpret_cast<const T*>(at[operand] + k * step[operand]));
  }

  // Reads up to kCount elements. The first kSure are known to exist, and need no bounds check.
  template <int kSure, int kCount>
  HIPGRAD_DEVICE void read(const Args<Op>& args, typename Op::Item (&items)[kCount]) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      items[k] = Op::padding();
      if (k < kSure || k < left) {
        items[k] = args.op.item(element<typename Op::Input>(kInput, k),
                                Op::kInputs == 2 ? element<typename Op::Other>(kOther, k) : 0,
                                {position + k * lanes, k == target});
      }
    }
    if (!args.is_causal()) return;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (k >= visible) items[k] = Op::padding();
    }
  }

  HIPGRAD_DEVICE Result& result(int k) const {
    return *reinterpret_cast<Result*>(at[kResult] + k * step[kResult]);
  }

  HIPGRAD_DEVICE void advance(int count) {
#pragma unroll
    for (int i = 0; i < 3; ++i) at[i] += count * step[i];
    left -= count;
    visible -= count;
    target -= count;
    position += count * lanes;
  }
};

// The rows of a staged box.
template <class Op>
struct Rows {
  const Args<Op>& args;  // NOLINT(*-ref-data-members): It lives within one kernel.
  const Boxes& boxes;    // NOLINT(*-ref-data-members)
  int64_t first_key;
  uint32_t part;
  Array<char*, 4> corner;
  BoxCounts counts;
  int length;                      // of this box's part of each row
  typename Args<Op>::Sums sums{};  // for a loss: over the rows that this thread has finished

  HIPGRAD_DEVICE int lanes() const { return 1 << boxes.lanes_log2; }
  HIPGRAD_DEVICE int lane() const { return threadIdx.x & (lanes() - 1); }

  HIPGRAD_DEVICE void finish(typename Op::Summary summary, Row id) {
    if (lane() == 0) sums = Plus{}(sums, args.op.finish(summary, id));
  }

  // Calls `visit(row, id, exists, cursor)` for this thread's rows. A lane without a row gets no
  // elements, but still makes the call, because the whole wave has to reach the shuffles. A box at
  // the edge of the tensor may have fewer rows than the others. A softmax computes the missing rows
  // from whatever shared memory holds, and never stores them.
  template <class Visit>
  HIPGRAD_DEVICE void for_each(Visit visit) const {
    const int first_of_wave = threadIdx.x / kWave * kWave >> boxes.lanes_log2;
    const int in_wave = threadIdx.x % kWave >> boxes.lanes_log2;
    const int count = (length - lane() + lanes() - 1) >> boxes.lanes_log2;
#pragma unroll 1
    for (int first = first_of_wave; first < boxes.row.count();
         first += blockDim.x >> boxes.lanes_log2) {
      const int row = first + in_wave;
      bool exists = row < boxes.row.count();
      const auto offset = boxes.row(exists ? row : first, {}).offset;
      Cursor<Op> cursor{{}, {}, count};
      Row id{first_key, -1};
      if (Op::kLoss || args.is_causal()) {
        const auto found = boxes.key(row, counts);
        exists &= found.inside;
        id.key += exists ? found.offset[0] : 0;
        if constexpr (Op::kLoss)
          id.target =
              args.op.position_of(*reinterpret_cast<const int64_t*>(corner[kKey] + offset[kKey]));
        const int64_t position = int64_t{part} * boxes.extent + lane();
        cursor.position = static_cast<int>(position);
        cursor.lanes = lanes();
        const int to_target = id.target - static_cast<int>(position);
        if ((to_target & (lanes() - 1)) == 0) cursor.target = to_target >> boxes.lanes_log2;
        cursor.visible =
            (count_below(position, args.visible(id.key), length) + lanes() - 1) >> boxes.lanes_log2;
      }
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        cursor.at[i] = corner[i] + (offset[i] + lane() * boxes.pitch[i]);
        cursor.step[i] = boxes.pitch[i] << boxes.lanes_log2;
      }
      // A lane without a row points at spare bytes, so that it never reads a row that another lane
      // is overwriting.
      char* const spare = dynamic_shared() + boxes.exchange_at;
      if (!exists) cursor = {{spare, spare, spare}, {}, 0};
      visit(row, id, exists, cursor);
    }
  }
};

// Processes a whole row in registers, with the smallest multiple of kStep that covers a thread's
// elements. That multiple is from kLeast to kMost.
template <int kStep, int kLeast, int kMost, class Op>
HIPGRAD_DEVICE void map_held(Rows<Op>& rows, Row id, bool exists, const Cursor<Op>& cursor) {
  if constexpr (kLeast < kMost) {
    constexpr int kMiddle = (kLeast + kMost - kStep) / 2;
    rows.boxes.per_thread <= kMiddle
        ? map_held<kStep, kLeast, kMiddle>(rows, id, exists, cursor)
        : map_held<kStep, kMiddle + kStep, kMost>(rows, id, exists, cursor);
  } else {
    constexpr int kSure = kMost - kStep;
    const Op& op = rows.args.op;
    HeldRow<Op, kMost> mine;
    cursor.template read<kSure>(rows.args, mine.items);
    const auto summary = mine.summarize(op, rows.lanes());
    if (!exists) return;
    if constexpr (Op::kWritesResult) {
      const auto factors = op.factors(summary, id);
#pragma unroll
      for (int k = 0; k < kMost; ++k) {
        if (k < kSure || k < cursor.left)
          cursor.result(k) = narrow<typename Op::Result>(mine.result(op, factors, k));
      }
    } else {
      rows.finish(summary, id);
    }
  }
}

template <int kStep, int kLeast, int kMost, class Op>
HIPGRAD_DEVICE void map_held_rows(Rows<Op>& rows) {
  rows.for_each([&](int, Row id, bool exists, const Cursor<Op>& cursor) {
    map_held<kStep, kLeast, kMost>(rows, id, exists, cursor);
  });
}

// Calls `visit(items, cursor, whole)` for consecutive chunks of a lane's elements. A chunk that is
// `whole` has kCount elements, and needs no bounds checks. For a shorter build, float64 and the
// rare ops do without that second copy of the code.
template <int kCount, class Op, class Visit>
HIPGRAD_DEVICE void for_each_chunk(const Rows<Op>& rows, const Cursor<Op>& start, Visit visit) {
  typename Op::Item items[kCount];
#pragma unroll 1
  for (int line = 0; line < rows.boxes.line.count(); ++line) {
    const auto found = rows.boxes.line(line, rows.counts);
    if (!found.inside) continue;
    Cursor<Op> cursor = start;
#pragma unroll
    for (int i = 0; i < 3; ++i) cursor.at[i] += found.offset[i];
    constexpr bool kHasWhole = !Op::kRare && sizeof(typename Op::Real) == 4;
    if constexpr (kHasWhole) {
#pragma unroll 1
      for (; cursor.left >= kCount; cursor.advance(kCount)) {
        cursor.template read<kCount>(rows.args, items);
        visit(items, cursor, std::true_type{});
      }
    }
#pragma unroll 1
    for (; cursor.left > 0; cursor.advance(kCount)) {
      cursor.template read<1>(rows.args, items);
      visit(items, cursor, std::false_type{});
      if constexpr (kHasWhole) break;
    }
  }
}

constexpr int kChunk = 8;

template <class Op>
HIPGRAD_DEVICE void apply_chunks(const Rows<Op>& rows, const Cursor<Op>& cursor,
                                 typename Op::Factors factors) {
  const Args<Op>& args = rows.args;
  for_each_chunk<kChunk>(rows, cursor, [&](const auto& items, const Cursor<Op>& chunk, auto whole) {
    Array<typename Op::Real, kChunk> values;
#pragma unroll
    for (int k = 0; k < kChunk; ++k) values[k] = args.op.apply(factors, items[k]);
    if (args.blends()) {
#pragma unroll
      for (int k = 0; k < kChunk; ++k) {
        if (whole || k < chunk.left) values[k] += args.beta * widen(chunk.result(k));
      }
    }
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      if (whole || k < chunk.left) chunk.result(k) = narrow<typename Op::Result>(values[k]);
    }
  });
}

template <class Op>
HIPGRAD_DEVICE void map_long_rows(const Args<Op>& args, Rows<Op>& rows, uint32_t number) {
  using Summary = typename Op::Summary;
  const Op& op = args.op;
  const Boxes& boxes = rows.boxes;
  const uint32_t part = rows.part;
  const int64_t first_row = int64_t{boxes.by_parts.narrow(number)[0]} * boxes.row.count();
  auto* exchanged = reinterpret_cast<Summary*>(&boxes.mailbox() + 1);
  if (boxes.clustered) Mailbox::await_openings();

  // A cluster runs this loop twice: first to exchange its summaries, and then to apply them.
#pragma unroll 1
  for (Phase phase = boxes.clustered ? Phase::kSummarize : args.phase;; phase = Phase::kApply) {
    rows.for_each([&](int row, Row id, bool exists, const Cursor<Op>& cursor) {
      Summary summary = Op::nothing();
      if (phase != Phase::kApply) {
        // Longer chunks of a smoothed float64 loss would spill AMD's scalar registers.
        constexpr bool kWidest = std::is_same_v<Summary, LossSummary<double, /*kSmoothed=*/true>>;
        constexpr int kCount = kWidest ? kChunk / 2 : kChunk;
        for_each_chunk<kCount>(rows, cursor, [&](const auto& items, const auto&, auto) {
          const auto each = [&](auto take) {
#pragma unroll
            for (const auto& item : items) take(0, item);
          };
          summary = op(summary, op.template summarize<1>(each, [](auto x, auto) { return x; })[0]);
        });
        summary = reduce_lanes(summary, rows.lanes(), op);
      }
      if (phase == Phase::kSummarize) {
        if (!boxes.clustered && exists && rows.lane() == 0)
          args.summary(first_row + row, id.key, part) = summary;
        // The mailbox counts on every row of the box, even on one that lies outside the tensor.
        const bool sends = boxes.clustered && row < boxes.row.count();
#pragma unroll 1
        for (uint32_t rank = rows.lane(); sends && rank < args.parts; rank += rows.lanes())
          boxes.mailbox().send(rank, &exchanged[part * boxes.row.count() + row], summary);
        return;
      }
      if (!exists) return;
      if (phase == Phase::kApply && !boxes.clustered)
        summary = args.summary(first_row + row, id.key);
#pragma unroll 1
      for (uint32_t rank = 0; boxes.clustered && rank < args.parts; ++rank) {
        summary = op(summary, exchanged[rank * boxes.row.count() + row]);
      }

      if constexpr (Op::kWritesResult) {
        apply_chunks(rows, cursor, op.factors(summary, id));
      } else {
        rows.finish(summary, id);
      }
    });
    if (!boxes.clustered || phase == Phase::kApply) return;
    boxes.mailbox().receive();
  }
}

template <class Op>
HIPGRAD_KERNEL(kMaxBoxThreads, sizeof(typename Op::Real) == 8 ? 2 : 4)
softmax_boxes_kernel(Slice<kMaxBoxThreads> slice, Args<Op> args, Boxes boxes) {
  const Block block = slice.wait_and_reverse(args.reversed);
  using Result = typename Op::Result;
  if (boxes.clustered)
    boxes.mailbox().open(args.parts * boxes.row.count() * sizeof(typename Op::Summary));
  const uint32_t number = block.index;
  const auto corner = boxes.grid(number);
  const bool writes = args.phase != Phase::kSummarize;

  Rows<Op> rows{args,
                boxes,
                corner.offset[kKey],
                boxes.by_parts.narrow(number)[1],
                {},
                corner.counts,
                std::min(boxes.extent, corner.counts[boxes.cut_index])};
#pragma unroll
  for (int i = 0; i < (Op::kLoss ? 4 : 3); ++i)
    rows.corner[i] = boxes.operands[i].staged(corner.offset[i]);
  constexpr std::pair<int, int> kSizes =
      std::minmax({sizeof(typename Op::Input), sizeof(typename Op::Other), sizeof(Result),
                   Op::kLoss ? sizeof(int64_t) : sizeof(Result)});
#pragma unroll 1
  for (int i = 0; i < (Op::kLoss                 ? 4
                       : writes && args.blends() ? 3
                                                 : Op::kInputs);
       i += Op::kLoss ? kKey : 1) {
    if (boxes.operands[i].exists())
      boxes.operands[i].load<kSizes.first, kSizes.second>(corner.offset_of(i), corner.counts);
  }
  await_copies();
  block_sync();

  // A padding element costs as many instructions as a real one. Narrower types spend less time on
  // memory that could hide this cost, so they round a lane's element count up in finer steps.
  constexpr int kBytes = sizeof(typename Op::Input) + sizeof(Result);
  constexpr int kStep = kBytes == 4 && !Op::kFused ? 2 : 4;
  constexpr int kMostHeld = kHeldBytes / sizeof(typename Op::Real);
  const bool held = !Op::kRare && args.parts == 1 && !args.blends() && boxes.line.count() == 1 &&
                    boxes.per_thread <= kMostHeld;
  if (!held) {
    map_long_rows(args, rows, number);
  } else if constexpr (!Op::kRare && !Op::kWritesResult && kSpillsScalars) {
    // With a second loop, the forward of a loss would use scratch memory on RDNA4.
    map_held_rows<kStep, kStep, kMostHeld>(rows);
  } else if constexpr (!Op::kRare) {
    // The shortest rows have a loop of their own, since choosing among all counts for each row
    // would cost them up to a fifth of their time.
    constexpr int kFew = 4;
    boxes.per_thread <= kFew ? map_held_rows<kStep, kStep, kFew>(rows)
                             : map_held_rows<kStep, kFew + kStep, kMostHeld>(rows);
  }

  if constexpr (Op::kWritesResult) {
    block_sync();
    if (writes)
      boxes.operands[kResult].store<sizeof(Result)>(corner.offset[kResult], corner.counts);
  } else {
    args.add_up(rows.sums, block);
  }
}

}  // namespace

void launch_boxes(const Problem& problem, const Plan& plan, Pass pass, const Queue& queue) {
  const Box& box = plan.box;
  const std::array stagings{box.staging(kInput), box.staging(kOther), box.staging(kResult),
                            box.staging(kKey)};
  const auto pitches = [&](int dim) {
    Array<int, 3> bytes{};
    for (int i = 0; i < 3; ++i) bytes[i] = stagings[i].pitch[dim] * element_bytes(problem, i);
    return bytes;
  };
  BoxIndexer<int, 4> row;
  BoxIndexer<int, 3> line;
  BoxIndexer<int64_t, 1> key;
  for (const int dim : box.order_of(writes_result(problem) ? kResult : kInput)) {
    if (dim == 0) continue;
    const auto bytes = pitches(dim);
    if (dim < std::ssize(problem.reduced)) {
      line.add(box.extent(dim), box.cut_index(dim), bytes);
      continue;
    }
    row.add(box.extent(dim), box.cut_index(dim),
            {bytes[0], bytes[1], bytes[2], stagings[kKey].pitch[dim] * int{sizeof(int64_t)}});
    key.add(box.extent(dim), box.cut_index(dim), {box.dims()[dim].stride[kKey]});
  }
  // The parts of a row are consecutive blocks, because the reduced dimensions come first.
  std::vector<int> order(box.dims().size());
  std::iota(order.begin(), order.end(), 0);
  const Boxes boxes{log2_of(plan.lanes),
                    plan.per_thread,
                    box.extent(0),
                    box.cut_index(0),
                    plan.clustered,
                    Divider::small(plan.parts),
                    box.shared_bytes(),
                    pitches(0),
                    row,
                    line,
                    key,
                    {{{box, kInput, stagings[kInput]},
                      {box, kOther, stagings[kOther]},
                      {box, kResult, stagings[kResult]},
                      {box, kKey, stagings[kKey]}}},
                    {box, order}};
  const int cluster = plan.clustered ? static_cast<int>(plan.parts) : 1;
  const Grid grid{plan.blocks, plan.threads,
                  boxes.exchange_at + exchange_bytes(problem, box, cluster), cluster, plan.lanes};
  with_op(problem, [&]<class Op>(Op op) {
    launch<softmax_boxes_kernel<Op>>(queue, grid, Args<Op>(op, problem, plan, pass), boxes);
  });
}

}  // namespace hipgrad::hip::softmax
