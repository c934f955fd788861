// The softmax plan. It chooses a strategy from the layout, and then the smallest group of threads
// that can hold a row.
#include <numeric>
#include <optional>

#include "hip/platform/tuning.h"
#include "hip/softmax/strategies.h"

namespace hipgrad::hip::softmax {
namespace {

using Strategy = Plan::Strategy;

// How many summaries a lane of the join takes. Fewer would not pay for its shuffles, and it would
// wait too long for more.
constexpr int kLeastLaneParts = 8, kMostLaneParts = 64;
// With fewer elements in a part of a row, its summary would take too much workspace.
constexpr int kShortestPart = 32;

template <class Test>
bool every_operand(Test test) {
  return test(kInput) && test(kOther) && test(kResult);
}

// Whether the problem only computes summaries (a loss's forward) or only applies saved ones (its
// backward). The rows are then read once however many blocks share them, so nothing is gained by
// holding them whole.
bool streams(const Problem& problem) {
  return problem.loss && (!problem.backward || problem.loss->saved != nullptr);
}

// The most blocks of a cluster. The kernels cannot apply saved summaries in one.
int cluster_for(const Problem& problem, const Limits& limits) {
  return streams(problem) ? 1 : limits.cluster_blocks;
}

bool is_vectorized(const Problem& problem, const Space& inner, const Space& outer, int width) {
  return every_operand(
      [&](size_t operand) { return has_vectors(problem, operand, inner, outer, width); });
}

bool has_vectors_along(const Problem& problem) {
  return is_vectorized(problem, problem.reduced, problem.kept, width_of(problem));
}

int64_t row_vectors(const Problem& problem) {
  return std::max<int64_t>(problem.reduced[0].size / width_of(problem), 1);
}

Plan plan_tiny_rows(const Problem& /*problem*/, const Limits& /*limits*/) {
  return {Strategy::kTinyRows, kThreads, 1, kShortRowVectors};
}

Plan plan_short_rows(const Problem& problem, const Limits& limits) {
  // A vector is half of a 32-byte sector. A row of two vectors therefore gets two lanes, so that
  // one load covers the whole sector.
  const int64_t vectors = row_vectors(problem);
  const int lanes = power_of_two_for(
      std::max<int64_t>(ceil_div(vectors, kShortRowVectors), std::min<int64_t>(vectors, 2)),
      limits.wave_size);
  return {Strategy::kShortRows, kThreads, lanes, static_cast<int>(ceil_div(vectors, lanes))};
}

Plan plan_rows(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->softmax;
  const int width = width_of(problem);
  const int64_t vectors = row_vectors(problem);
  const auto shared_by = [&](int threads, int lanes, int64_t parts) {
    const auto per_thread = static_cast<int>(ceil_div(vectors, lanes * parts));
    return Plan{Strategy::kRows, threads, lanes, per_thread, parts};
  };

  // With few rows, each row gets more threads than it needs, to raise occupancy.
  const int64_t spare =
      limits.compute_units * int64_t{tuning.least_threads_per_unit} / count_of(problem.kept);
  const int64_t needed = ceil_div(vectors, kRowVectors / inputs_of(problem));
  const int64_t threads = std::max(needed, std::min({spare, vectors, int64_t{kThreads}}));
  if (threads <= limits.wave_size) {
    // An access of two lanes covers a whole sector, and one of four lanes half a cache line. Each
    // element before a row's first aligned vector or after its last needs a lane of its own.
    const int64_t coalesced = std::min<int64_t>(vectors, vectors < 8 ? 2 : 4);
    const int64_t least = has_vectors_along(problem) && !problem.causal ? coalesced : 2 * width;
    const int lanes = power_of_two_for(std::max(threads, least), kThreads);
    return shared_by(kThreads / 2, lanes, 1);
  }
  const int most_threads =
      streams(problem) ? tuning.largest_lone_block
                       : max_row_threads(size_of(problem.input_dtype)) * limits.cluster_blocks;
  if (threads > most_threads) {
    return shared_by(kThreads, kThreads, ceil_div(threads, kThreads));
  }
  // A long row goes to a cluster of small blocks, because several blocks on a compute unit overlap
  // their loads, arithmetic and stores.
  const int parts = static_cast<int>(
      std::min<int64_t>(threads <= tuning.largest_lone_block ? 1 : ceil_div(threads, kThreads),
                        limits.cluster_blocks));
  const auto lanes = static_cast<int>(round_up(ceil_div(threads, parts), limits.wave_size));
  Plan chosen = shared_by(lanes, lanes, parts);
  chosen.clustered = parts > 1;
  return chosen;
}

bool has_column_vectors(const Problem& problem) {
  return has_vectors_across(problem, kInput) && has_vectors_across(problem, kResult) &&
         (has_vectors_across(problem, kOther) ||
          (problem.masked && !problem.backward && problem.kept[0].stride[kOther] == 0));
}

// How many positions kColumns would fold into one (see fold.h), or 1 if it cannot or need not. Only
// the plain softmax has kernels for that, and not in float64.
int fold_of(const Problem& problem) {
  const int unit = fold_unit(problem);
  const int64_t rows = problem.kept[0].size, length = problem.reduced[0].size;
  const bool is_dense = every_operand([&](size_t operand) {
    return is_aligned(problem.data[operand], kVectorBytes) &&
           problem.kept[0].stride[operand] == 1 && problem.reduced[0].stride[operand] == rows &&
           (problem.kept.size() == 1 || problem.kept[1].stride[operand] == rows * length);
  });
  const bool folds = is_dense && problem.kept.size() <= 2 && rows >= unit &&
                     rows < INT32_MAX / 2 / unit && !problem.loss && !problem.masked &&
                     problem.input_dtype != DType::kFloat64;
  const int fold = unit / static_cast<int>(std::gcd(rows, unit));
  return folds && length >= fold * kShortestPart ? fold : 1;
}

Plan plan_columns(const Problem& problem, const Limits& limits) {
  constexpr int kLine = 8, kSector = 2;  // a cache line and a sector, in vectors
  const auto& tuning = limits.tuning->softmax;
  // `most` and `usual` count the vectors that a thread stages in shared memory, over all inputs.
  const int summaries = std::max(kThreads * width_of(problem) * summary_bytes(problem), 24 << 10);
  const int most = std::min(tuning.most_staged_vectors,
                            (limits.shared_bytes - summaries) / (kThreads * kVectorBytes));
  // The usual count leaves room for a second block, whose loads overlap this one's arithmetic.
  const int beside_another = (limits.shared_bytes / 2 - (8 << 10)) / (kThreads * kVectorBytes);
  const int usual = std::min({most, tuning.usual_staged_vectors, beside_another});

  const int64_t length = problem.reduced[0].size;
  const int widest = power_of_two_for(count_of(problem.kept) / width_of(problem), kThreads);
  const auto shaped = [&](int across, int64_t parts) {
    const auto per_thread = static_cast<int>(ceil_div(length, parts * (kThreads / across)));
    return Plan{Strategy::kColumns, kThreads, across, per_thread, parts};
  };
  const auto fits = [&](int across, int parts, int vectors) {
    return length <= int64_t{vectors} / inputs_of(problem) * parts * (kThreads / across);
  };
  const bool is_aligned = has_column_vectors(problem);
  for (int across = widest; is_aligned && across >= std::min(kLine, widest); across /= 2) {
    if (fits(across, 1, usual)) return shaped(across, 1);
  }
  // Reading half cache lines costs less than a larger cluster does, and reading single sectors
  // costs less than reading the rows twice.
  for (const int narrowest : {kLine / 2, kSector}) {
    for (int parts = 1; parts <= limits.cluster_blocks && is_aligned && !streams(problem);
         parts *= 2) {
      for (int across = std::min(kLine, widest); across >= std::min(narrowest, widest);
           across /= 2) {
        if (!fits(across, parts, most)) continue;
        Plan chosen = shaped(across, parts);
        chosen.clustered = parts > 1;
        return chosen;
      }
    }
  }
  const int fold = fold_of(problem);
  const Problem aligned = folded(problem, fold);
  // Longer runs leave fewer partial sectors, where the stores are not aligned to sectors.
  const bool straddles =
      aligned.reduced[0].stride[kResult] * size_of(problem.result_dtype) % kSectorBytes != 0;
  const int wanted = !writes_result(problem) ? kLine : straddles ? 4 * kLine : tuning.split_lanes;
  const int most_each = usual / inputs_of(problem);
  int across = power_of_two_for(count_of(aligned.kept) / width_of(problem), wanted);
  while (kThreads / across * most_each < 2 * kShortestPart) across /= 2;
  const int64_t positions = ceil_div(aligned.reduced[0].size, kThreads / across);
  const int64_t parts = ceil_div(positions, most_each);
  return {.strategy = Strategy::kColumns,
          .threads = kThreads,
          .lanes = across,
          .per_thread = static_cast<int>(ceil_div(positions, parts)),
          .parts = parts,
          .fold = fold};
}

// How many adjacent rows a thread of kThreadRows takes.
int rows_per_thread(const Problem& problem) {
  const bool vectorized = problem.loss && !is_rare(problem) &&
                          is_vectorized(problem, problem.kept, problem.reduced, kThreadWidth);
  return vectorized ? kThreadWidth : 1;
}

Plan plan_thread_rows(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->softmax;
  constexpr int kLongestPart = 4096;  // A longer running sum would gather too much rounding error.
  const Dim<4>& along = problem.reduced[0];
  const int width = rows_per_thread(problem);
  const int64_t threads = count_of(problem.kept) / width;
  const int64_t card = int64_t{tuning.least_threads_per_unit} * limits.compute_units;
  // Splitting rows into parts costs another launch, unless the summaries were saved.
  const bool splits = 2 * threads < card || along.size > tuning.longest_thread_row ||
                      (problem.backward && streams(problem));
  const int64_t parts = std::min(ceil_div(tuning.thread_rounds * card, threads),
                                 along.size / tuning.shortest_thread_part);
  const int64_t each = std::min<int64_t>(
      round_up(ceil_div(along.size, splits && parts > 1 ? parts : 1), kThreadBytes / 4),
      kLongestPart);
  return Plan{Strategy::kThreadRows, kThreads, width, static_cast<int>(each),
              ceil_div(along.size, each)};
}

// Whether each element of the mask is read so often that its layout hardly matters.
bool has_cached_mask(const Problem& problem, const Limits& limits) {
  int64_t uses = 1;
  for (const Dim<4>& dim : problem.kept) uses *= dim.stride[kOther] == 0 ? dim.size : 1;
  return problem.masked && !problem.backward && uses >= limits.tuning->softmax.least_mask_uses;
}

// A box of one element, whose first dimension is the longest reduced one.
Box empty_box(const Problem& problem) {
  Space dims = problem.reduced;
  std::swap(dims[0], *std::ranges::max_element(dims, {}, &Dim<4>::size));
  dims.insert(dims.end(), problem.kept.begin(), problem.kept.end());
  std::array<BoxOperand, kBoxOperands> operands{};
  for (const Operand operand : {kInput, kOther, kResult}) {
    if (operand == kResult ? writes_result(problem) : operand < inputs_of(problem))
      operands[operand] = {problem.data[operand], element_bytes(problem, operand)};
  }
  if (problem.loss) operands[kKey] = {problem.loss->target, sizeof(int64_t)};
  Box box(strides_of<kBoxOperands>(dims, {kInput, kOther, kResult, kKey}), operands);
  if (writes_result(problem) && problem.beta == 0 && !box.share_buffer(kResult, kInput))
    box.share_buffer(kResult, kOther);
  return box;
}

// Adds rows to a box, within `most_bytes` of shared memory. If `segment_bytes` is given, the box
// grows only along dimensions with a smaller stride than the rows have, and only until its
// contiguous segments are that long.
void add_rows(Box& box, const Problem& problem, const Limits& limits, int most_bytes,
              std::optional<int> segment_bytes = {}) {
  const auto is_kept = [&](int dim) { return dim >= std::ssize(problem.reduced); };
  std::vector<Box::Goal> goals;
  for (const Operand operand : {kResult, kInput, kOther}) {
    if (operand == kOther && segment_bytes && has_cached_mask(problem, limits)) continue;
    std::vector<int> dims = box.order_of(operand);
    if (segment_bytes) dims.erase(std::ranges::find_if_not(dims, is_kept), dims.end());
    goals.push_back({Box::select(std::move(dims), is_kept)});
    if (segment_bytes) goals.back().enough = *segment_bytes / element_bytes(problem, operand);
  }
  box.grow(goals, [&](const Box& larger) { return larger.shared_bytes() <= most_bytes; });
  if (!segment_bytes) return;
  // These are few rows, and a power of two of them keeps all of a block's threads busy.
  for (int dim = static_cast<int>(box.dims().size()) - 1; is_kept(dim); --dim) {
    if (box.extent(dim) == 1) continue;
    const int rows = rows_of(problem, box), others = rows / box.extent(dim);
    const int power = power_of_two_for(rows + 1, INT32_MAX) / 2, fewer = power / others;
    const bool is_near = 8 * fewer * others > 7 * power && 2 * rows < 3 * power;
    if (box.boxes_along(dim) > 2 && is_near) box.resize(dim, fewer);
    return;
  }
}

// Chooses the threads of a block, and how many of them share a row.
Plan plan_threads(Box box, const Problem& problem, bool clustered, const Limits& limits) {
  const auto& tuning = limits.tuning->softmax;
  Plan plan{Strategy::kBoxes};
  plan.threads =
      std::max(power_of_two_for(box.shared_bytes() / tuning.box_bytes_per_thread, kMaxBoxThreads),
               2 * limits.wave_size);
  for (int dim = 0; dim < std::ssize(problem.reduced); ++dim) plan.parts *= box.boxes_along(dim);
  plan.clustered = clustered;

  // A lane that holds its elements computes each exponential once.
  const int most_held = is_rare(problem) ? 0 : kHeldBytes / size_of(real_of(problem.input_dtype));
  const auto cost = [&](int lanes) {
    const int each = ceil_div(box.extent(0), lanes);
    const bool held = each <= most_held && plan.parts == 1 && problem.reduced.size() == 1;
    const int per_row = (held ? tuning.held_element_cost * round_up(each, 2)
                              : tuning.reread_element_cost * round_up(each, 8)) +
                        (problem.loss ? tuning.loss_row_cost : tuning.row_cost) +
                        (held ? 1 : tuning.reread_row_factor) *
                            (tuning.shuffle_cost * log2_of(lanes) + (held ? 0 : tuning.row_cost));
    return ceil_div(rows_of(problem, box) * lanes, plan.threads) * per_row;
  };
  plan.lanes = 1;
  for (int lanes = 2; lanes <= std::min(limits.wave_size, box.extent(0)); lanes *= 2) {
    if (cost(lanes) < cost(plan.lanes)) plan.lanes = lanes;
  }
  plan.per_thread = ceil_div(box.extent(0), plan.lanes);
  plan.box = std::move(box);
  return plan;
}

// Takes the first box shape in the tuning table that holds whole rows in a block or a cluster. If
// no shape does, or if rows span several dimensions, a box takes as much of its rows as fits. Rows
// that a box does not hold whole are read twice.
Plan plan_boxes(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->softmax;
  const Box empty = empty_box(problem);
  const int64_t length = empty.dims()[0].size;
  const int64_t bytes = count_of(empty.dims()) * inputs_of(problem) * size_of(problem.input_dtype);
  const int room = limits.shared_bytes - kVectorBytes;
  const int usual =
      std::min(box_budget(tuning.box_bytes, bytes, tuning.blocks_per_unit, limits), room);

  for (const auto& [segment_bytes, shared_bytes, most_parts] : tuning.box_shapes) {
    if (problem.reduced.size() > 1 || (streams(problem) && shared_bytes > tuning.split_box_bytes))
      break;
    Box box = empty;
    add_rows(box, problem, limits, room, segment_bytes);
    for (int parts = 1; parts <= std::min(most_parts, cluster_for(problem, limits)); ++parts) {
      if (!box.resize(0, ceil_div(length, parts)) ||
          box.shared_bytes() + exchange_bytes(problem, box, parts) >
              std::min(shared_bytes, limits.shared_bytes)) {
        continue;
      }
      if (parts == 1) add_rows(box, problem, limits, usual);
      const bool clustered = box.boxes_along(0) > 1;
      return plan_threads(std::move(box), problem, clustered, limits);
    }
  }
  const int most = std::min(tuning.split_box_bytes, room);
  std::vector<int> reduced(problem.reduced.size());
  std::iota(reduced.begin(), reduced.end(), 0);
  const auto split_box = [&](int64_t least_part) {
    Box box = empty;
    if (least_part > 1) box.resize(0, least_part);
    add_rows(box, problem, limits, most,
             problem.backward && streams(problem) ? tuning.apply_segment_bytes
                                                  : tuning.split_segment_bytes);
    box.grow({{reduced}}, [&](const Box& larger) { return larger.shared_bytes() <= most; });
    return box;
  };
  // Operands in different layouts can make a box hold tiny parts of very many rows. The summaries
  // would then be larger than the parts themselves, so the parts get a minimum length.
  const int64_t least_part = std::min<int64_t>(length, kShortestPart);
  Box box = split_box(1);
  if (box.extent(0) < least_part && problem.reduced.size() == 1) box = split_box(least_part);
  add_rows(box, problem, limits, usual);
  return plan_threads(std::move(box), problem, false, limits);
}

bool can_run(Strategy strategy, const Problem& problem, const Limits& limits) {
  if (problem.reduced.size() > 1) return strategy == Strategy::kBoxes;
  const Dim<4>& along = problem.reduced[0];
  switch (strategy) {
    case Strategy::kTinyRows:
      return (along.size == 2 || along.size == 4) && along.size < width_of(problem) &&
             !problem.loss && (problem.backward || !problem.masked) && !problem.causal &&
             problem.beta == 0 && problem.kept.size() == 1 && every_operand([&](size_t operand) {
               return along.stride[operand] == 1 && problem.kept[0].stride[operand] == along.size &&
                      is_aligned(problem.data[operand], kVectorBytes);
             });
    case Strategy::kShortRows:
      return !is_rare(problem) && has_vectors_along(problem) &&
             row_vectors(problem) <= int64_t{kShortRowVectors} * limits.wave_size;
    case Strategy::kRows:
      return along.stride[kResult] == 1;
    case Strategy::kColumns:
      return !is_rare(problem) &&
             element_bytes(problem, kOther) == element_bytes(problem, kInput) && !problem.causal &&
             (has_column_vectors(problem) || fold_of(problem) > 1);
    case Strategy::kThreadRows:
      return problem.loss && problem.kept[0].stride[kInput] == 1 &&
             std::ranges::max(along.stride) * size_of(problem.input_dtype) <= UINT32_MAX;
    default:
      return true;
  }
}

// With short runs of rows, adjacent threads would step from one run to the next, and use only parts
// of sectors.
bool suits_columns(const Problem& problem, const Limits& limits) {
  return problem.reduced[0].size > kThreads / 2 ||
         problem.kept[0].size * size_of(problem.input_dtype) >=
             limits.tuning->softmax.least_column_run_bytes;
}

// Long strided rows leave kBoxes short segments, and so many partial sectors. Reading them twice in
// whole sectors is then faster.
bool suits_folding(const Problem& problem, const Limits& limits) {
  const auto& tuning = limits.tuning->softmax;
  const int fold = fold_of(problem);
  if (fold == 1) return false;
  const int64_t length = problem.reduced[0].size / fold;
  const Plan boxes = plan_boxes(problem, limits);
  const bool is_flat = boxes.box.extent(1) == problem.kept[0].size;
  return boxes.parts > 1 && !is_flat && (!boxes.clustered || length > tuning.longest_clustered_row);
}

Strategy fastest(const Problem& problem, const Limits& limits) {
  using enum Strategy;
  const auto& tuning = limits.tuning->softmax;
  const auto can = [&](Strategy strategy) { return can_run(strategy, problem, limits); };
  if (can(kTinyRows)) return kTinyRows;
  if (can(kRows) && has_vectors_along(problem)) {
    const auto vectors = static_cast<uint64_t>(row_vectors(problem));
    const bool few_lanes =
        streams(problem) && vectors > 4 &&
        (row_vectors(problem) > tuning.most_short_loss_vectors || !std::has_single_bit(vectors));
    return can(kShortRows) && !few_lanes ? kShortRows : kRows;
  }
  const int bytes = size_of(problem.input_dtype);
  const int64_t length = problem.reduced[0].size;
  const bool columns =
      can(kColumns) && has_column_vectors(problem) && suits_columns(problem, limits);
  if (columns && length >= (bytes == 2 ? tuning.shortest_half_column : tuning.shortest_column))
    return kColumns;
  // A wave's stores of single half-type elements, or of short runs, leave many partial sectors.
  const bool stores_partly = problem.backward && streams(problem) &&
                             ((bytes == 2 && rows_per_thread(problem) == 1) ||
                              (problem.kept[0].size * bytes < tuning.apply_segment_bytes &&
                               problem.kept[0].size * bytes % kSectorBytes != 0));
  if (can(kThreadRows) && !stores_partly &&
      problem.kept[0].size * bytes >= (rows_per_thread(problem) * bytes > 2
                                           ? tuning.least_thread_run_bytes
                                           : tuning.least_half_run_bytes)) {
    return kThreadRows;
  }
  if (columns || (can(kColumns) && suits_folding(problem, limits))) return kColumns;
  const bool long_rows =
      length * bytes >= tuning.shortest_misaligned_row_bytes * (problem.loss ? 2 : 1) &&
      every_operand([&](size_t operand) { return !runs_across(problem, operand); });
  return can(kRows) && long_rows ? kRows : kBoxes;
}

int64_t blocks_of(const Problem& problem, const Plan& plan) {
  const int64_t rows = count_of(problem.kept);
  switch (plan.strategy) {
    case Strategy::kTinyRows:
      return ceil_div(rows * problem.reduced[0].size,
                      kThreads * plan.per_thread * width_of(problem));
    case Strategy::kShortRows:
      return ceil_div(rows, kThreads / plan.lanes * kShortRowVectors / plan.per_thread);
    case Strategy::kRows:
      return ceil_div(rows, plan.threads / plan.lanes) * plan.parts;
    case Strategy::kColumns:
      return ceil_div(rows * plan.fold, plan.lanes * width_of(problem)) * plan.parts;
    case Strategy::kThreadRows:
      return ceil_div(rows, kThreads * plan.lanes) * plan.parts;
    default:
      return plan.box.boxes();
  }
}

bool is_split(const Plan& plan) { return plan.parts * plan.fold > 1 && !plan.clustered; }

}  // namespace

Plan plan(const Problem& problem, const Limits& limits) {
  constexpr std::array kPlanners{plan_short_rows, plan_rows,        plan_columns,
                                 plan_boxes,      plan_thread_rows, plan_tiny_rows};
  const Strategy strategy =
      choose_strategy(limits.tuning->softmax.strategy, can_run, fastest, problem, limits);
  Plan chosen = kPlanners[static_cast<size_t>(strategy)](problem, limits);
  chosen.blocks = blocks_of(problem, chosen);
  chosen.rows = chosen.strategy == Strategy::kBoxes && !problem.loss
                    ? chosen.blocks / chosen.parts * rows_of(problem, chosen.box)
                    : count_of(problem.kept);
  if (is_split(chosen) && !(problem.backward && streams(problem))) {
    const int64_t parts = chosen.parts * chosen.fold;
    chosen.summaries_bytes = round_up(chosen.rows * parts * summary_bytes(problem), kVectorBytes);
    const int64_t card =
        int64_t{limits.tuning->softmax.least_threads_per_unit} * limits.compute_units;
    chosen.join_lanes = power_of_two_for(
        std::max(std::min(parts / kLeastLaneParts, card / chosen.rows), parts / kMostLaneParts),
        limits.wave_size);
    // The longer side is contiguous, for coalescing.
    chosen.summaries_by_row = parts > chosen.rows;
  }
  if (!writes_result(problem) && !problem.loss->per_row) {
    const int64_t threads = is_split(chosen) ? round_up(chosen.rows * chosen.join_lanes, kThreads)
                                             : chosen.blocks * chosen.threads;
    chosen.partial_sums = threads / limits.wave_size;
  }
  const int64_t sums = chosen.partial_sums + ceil_div(chosen.partial_sums, kTotalSpan);
  chosen.workspace_bytes =
      chosen.summaries_bytes + sums * 2 * size_of(real_of(problem.input_dtype));
  return chosen;
}

void run(const Problem& problem, const Plan& plan, void* workspace, const Queue& queue) {
  constexpr std::array kLaunchers{launch_short_rows, launch_rows,    launch_columns,
                                  launch_boxes,      launch_threads, launch_tiny_rows};
  const auto launch = kLaunchers[static_cast<size_t>(plan.strategy)];
  if (problem.backward && streams(problem))
    return launch(problem, plan, {Phase::kApply, problem.loss->saved, nullptr}, queue);

  void* sums =
      plan.partial_sums > 0 ? static_cast<char*>(workspace) + plan.summaries_bytes : nullptr;
  if (is_split(plan)) {
    launch(problem, plan, {Phase::kSummarize, workspace, nullptr}, queue);
    launch_join(problem, plan, {Phase::kWhole, workspace, sums}, queue);
    if (writes_result(problem)) launch(problem, plan, {Phase::kApply, workspace, nullptr}, queue);
  } else {
    launch(problem, plan, {Phase::kWhole, nullptr, sums}, queue);
  }
  if (sums != nullptr) launch_total(problem, plan, sums, queue);
}

}  // namespace hipgrad::hip::softmax
