// The last filter, which computes keys on the FMA units: from differences, or from products for an
// angular distance. Its keys are accurate on any data, so no query goes on from here. It is also
// the only filter for the angular distances that matrix cores do not suit.
//
// An item is 64 queries and one segment of the gallery, whose tiles pass through shared memory one
// step of features at a time. A thread has 4 queries, and the 8 members of one group in each tile.
// With fewer queries, several threads divide those members among them.
// The kernel is bound by arithmetic, or with few queries by memory.
#include "hip/common/constants.h"
#include "hip/neighbours/direct_key.h"
#include "hip/neighbours/filter.h"
#include "hip/points/staged_points.h"

namespace hipgrad::hip::neighbours {
namespace {

constexpr int kBlocks = 2, kOwn = 4, kQueries = kBlock / kTileGroups * kOwn;

template <class Real>
struct Shared {
  static constexpr int kStep = (kSharedMemoryIsScarce ? 64 : 128) / sizeof(Real);
  using Gallery = StagedPoints<Real, kTile, kStep, kBlock>;
  using Queries = StagedPoints<Real, kQueries, kStep, kBlock>;

  Gallery gallery[2];
  Queries queries[2];
  int64_t query_offsets[kQueries];
  Real inverse_norms[kTile + kQueries];  // for the cosine: of the points, and then of the queries
};

template <class Real, bool kAngular>
class Item {
  using Bits = BitsOfReal<Real>;
  using Arithmetic = DirectKey<Real, kAngular>;
  using Memory = Shared<Real>;
  static constexpr int kStep = Memory::kStep, kWidth = kVectorWidth<Real>;
  static constexpr int kOfQueries = kQueries * kStep / kBlock;  // coordinates that a thread loads
  using Sums = Array<Array<Real, kSpan>, kOwn>;

 public:
  HIPGRAD_DEVICE Item(const Search& search, const Chunk& chunk, const QueryTile& tile, int segment,
                      bool vectorized)
      : search_(search),
        segments_(tile.points, chunk.segments()),
        gallery_offset_(tile.gallery_offset),
        rows_(tile.rows),
        segment_(segment),
        slices_log2_(rows_ > 8 * kOwn   ? 0
                     : rows_ > 4 * kOwn ? 1
                     : rows_ > 2 * kOwn ? 2
                                        : 3),
        vectorized_(vectorized) {
    block_sync();
    if (const int row = threadIdx.x; row < rows_) {
      memory().query_offsets[row] =
          tile.query_offset + tile.query_at(row) * search.queries.row_stride;
    }
    block_sync();
  }

  HIPGRAD_DEVICE void summarise(KeySummary<Bits>* summaries, int groups) {
    const int features = search_.features;
    const bool is_cosine = kAngular && search_.kind == Measure::kCosine;
    Array<LeastKeys<Bits>, kOwn> least;
    store_queries(0, load(0, 0, 0, true));
#pragma unroll 1
    for (int number = 0, slot = 0; number < segments_.tiles(); ++number) {
      Sums total{}, recent{};
      typename Arithmetic::Size size;
      const bool measures = is_cosine && line() < (number == 0 ? kTile + kQueries : kTile);
#pragma unroll 1
      for (int first = 0; first < features; first += kStep, slot ^= 1) {
        await_copies();
        block_sync();
        // If the queries take a single step, both slots keep them.
        const bool is_last = first + kStep >= features, again = features > kStep || number == 0;
        const bool has_next = !is_last || number + 1 < segments_.tiles();
        Array<Real, kOfQueries> next{};
        if (has_next) next = load(slot ^ 1, number + is_last, is_last ? 0 : first + kStep, again);
        const int depth = std::min(features - first, +kStep);
        if (own_row() < rows_) multiply(recent, slot, depth);
        if (measures) measure(size, slot, depth);
        if (has_next && again) store_queries(slot ^ 1, next);
        if (Arithmetic::folds(first + kStep, features)) {
          if (kAngular) fold(size.total, size.recent);
          if (own_row() >= rows_) continue;
#pragma unroll
          for (int member = 0; member < kSpan; ++member) {
            if (member == members()) break;
#pragma unroll
            for (int q = 0; q < kOwn; ++q) fold(total[q][member], recent[q][member]);
          }
        }
      }
      if (measures) memory().inverse_norms[line()] = size.inverse_norm();
      if (is_cosine) block_sync();
      if (own_row() >= rows_) continue;
      const int points = segments_.tile(segment_, number).points;
#pragma unroll
      for (int pair = 0; pair < kOwn * kSpan; ++pair) {
        const int q = pair % kOwn, member = pair / kOwn, column = column_of(member);
        if (member == members()) break;
        // A query whose norm is out of range makes the factor NaN too.
        const Real* inverses = memory().inverse_norms;
        const Real factor =
            is_cosine ? fma(inverses[kTile + own_row() + q], Real{0}, inverses[column]) : 1;
        const Bits key = Arithmetic::of(total[q][member] + recent[q][member], factor);
        least[q].add(column < points ? key : ~Bits{0}, number * kSpan + first_member() + member);
      }
    }
    store(least, summaries, groups);
  }

 private:
  static HIPGRAD_DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(dynamic_shared()); }
  HIPGRAD_DEVICE int own_row() const { return (threadIdx.x / kTileGroups >> slices_log2_) * kOwn; }
  HIPGRAD_DEVICE int slice() const { return threadIdx.x / kTileGroups & ((1 << slices_log2_) - 1); }
  // This thread's members of a tile are the `members()` from `first_member()` on.
  HIPGRAD_DEVICE int members() const { return kSpan >> slices_log2_; }
  HIPGRAD_DEVICE int first_member() const { return slice() * members(); }
  HIPGRAD_DEVICE int column_of(int member) const {
    return (first_member() + member) * kTileGroups + threadIdx.x % kTileGroups;
  }

  // Joins the slices of each group, and writes its summary.
  HIPGRAD_DEVICE void store(const Array<LeastKeys<Bits>, kOwn>& least, KeySummary<Bits>* summaries,
                            int groups) const {
    auto* const of_threads = reinterpret_cast<Array<LeastKeys<Bits>, kOwn>*>(memory().gallery);
    static_assert(kBlock * sizeof(least) <= sizeof(Memory));
    block_sync();
    of_threads[threadIdx.x] = least;
    block_sync();
#pragma unroll 1
    for (int q = 0; q < kOwn && own_row() + q < rows_ && slice() == 0; ++q) {
      LeastKeys<Bits> whole;
#pragma unroll 1
      for (int other = 0; other < 1 << slices_log2_; ++other)
        whole.join(of_threads[threadIdx.x + other * kTileGroups][q]);
      summaries[(own_row() + q) * groups + column_of(0)] = whole.summary(~Bits{0});
    }
  }

  // Starts to stage one step of a gallery tile, and returns this thread's share of the queries.
  HIPGRAD_DEVICE Array<Real, kOfQueries> load(int slot, int number, int first, bool with_queries) {
    const Search& search = args_in_loop(search_);
    const Segments::Tile tile = segments_.tile(segment_, number);
    Points points = search.gallery;
    points.row_stride *= segments_.count();
    memory().gallery[slot].stage(
        points.data, search.dtype, points,
        {gallery_offset_ + tile.first_point * search.gallery.row_stride +
             first * points.feature_stride,
         std::max(tile.points, 1), std::min(search.features - first, +kStep), vectorized_});
    Array<Real, kOfQueries> loaded{};
    const int feature = first + thread_in_loop() % kStep;
    if (!with_queries || feature >= search.features) return loaded;
    with_stored<Real>(search.dtype, [&]<class T>(Tag<T>) {
      const T* column =
          static_cast<const T*>(search.queries.data) + feature * search.queries.feature_stride;
#pragma unroll
      for (int n = 0; n < kOfQueries; ++n) {
        if (query_row(n) < rows_) loaded[n] = widen(column[memory().query_offsets[query_row(n)]]);
      }
    });
    return loaded;
  }

  static HIPGRAD_DEVICE int query_row(int n) { return (threadIdx.x + n * kBlock) / kStep; }

  static HIPGRAD_DEVICE void store_queries(int slot, const Array<Real, kOfQueries>& loaded) {
#pragma unroll
    for (int n = 0; n < kOfQueries; ++n)
      memory().queries[slot].cell[query_row(n) * Memory::Queries::kPitch + threadIdx.x % kStep] =
          loaded[n];
  }

  HIPGRAD_DEVICE void multiply(Sums& sums, int slot, int depth) const {
    if (slices_log2_ == 0) return multiply<kSpan>(sums, slot, depth);
    if (slices_log2_ == 1) return multiply<kSpan / 2>(sums, slot, depth);
    slices_log2_ == 2 ? multiply<kSpan / 4>(sums, slot, depth)
                      : multiply<kSpan / 8>(sums, slot, depth);
  }

  template <int kMembers>
  HIPGRAD_DEVICE void multiply(Sums& sums, int slot, int depth) const {
#pragma unroll 1
    for (int feature = 0; feature < depth; feature += kWidth) {
      Array<Vector<Real, kWidth>, kOwn> queries;
#pragma unroll
      for (int q = 0; q < kOwn; ++q)
        queries[q] = memory().queries[slot].vector(own_row() + q, feature);
#pragma unroll
      for (int member = 0; member < kMembers; ++member) {
        if (member % kWidth == 0) limit_scheduling();
        const auto point = memory().gallery[slot].vector(column_of(member), feature);
#pragma unroll
        for (int term = 0; term < kWidth * kOwn; ++term) {
          const Real a = queries[term % kOwn][term / kOwn], b = point[term / kOwn];
          Real& sum = sums[term % kOwn][member];
          sum = Arithmetic::add(sum, a, b);
        }
      }
    }
  }

  // The row whose norm this thread sums. With few queries, the last threads have no products.
  static HIPGRAD_DEVICE int line() { return kBlock - 1 - threadIdx.x; }

  static HIPGRAD_DEVICE void measure(typename Arithmetic::Size& size, int slot, int depth) {
#pragma unroll 4
    for (int feature = 0; feature < depth; feature += kWidth) {
      const auto vector = line() < kTile ? memory().gallery[slot].vector(line(), feature)
                                         : memory().queries[slot].vector(line() - kTile, feature);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) size.add(vector[e]);
    }
  }

  const Search& search_;  // NOLINT(*-ref-data-members): It lives for one item.
  Segments segments_;
  int64_t gallery_offset_;
  int rows_, segment_;
  int slices_log2_;  // of the threads that share the members of a group
  bool vectorized_;
};

template <class Real, bool kAngular>
HIPGRAD_KERNEL(kBlock, sizeof(Real) == 4 ? kBlocks : 1)
direct_keys_kernel(Slice<kBlock> slice, int items, int blocks, bool vectorized, Chunk chunk,
                   Search search) {
  const Block block = slice.wait_for_previous_kernel();
  if (chunk.source != kNoList && chunk.is_used[chunk.source] == 0) return;
#pragma unroll 1
  for (int item = block.index; item < items; item += blocks) {
    const Chunk& fresh = args_in_loop(chunk);
    Digits digits{static_cast<uint32_t>(item)};
    const int first_row = search.queries.count > kQueries ? digits.take(2) * kQueries : 0;
    QueryTile tile(args_in_loop(search), fresh, digits.take(fresh.tiles));
    tile.narrow(first_row, kQueries);
    if (uniform(tile.rows) == 0) continue;
    Item<Real, kAngular>(search, fresh, tile, digits.rest, vectorized)
        .summarise(tile.summaries<KeySummary<BitsOfReal<Real>>>(fresh) + digits.rest * kTileGroups,
                   chunk.groups);
  }
}

}  // namespace

void launch_direct_keys(const Problem& problem, const Chunk& chunk, const Queue& queue) {
  static_assert(kTile == 2 * kQueries);
  const int items = (problem.queries.count > kQueries ? 2 : 1) * chunk.tiles * chunk.segments();
  const int blocks = blocks_for_listed(chunk, items, kBlocks, queue.limits);
  const auto start = [&]<class Real, bool kAngular>() {
    const bool vectorized = is_vectorized(problem.gallery, problem.features, kVectorWidth<Real>,
                                          problem.dtype, Problem::kGallery, problem.batch);
    launch<direct_keys_kernel<Real, kAngular>>(queue, {blocks, kBlock, sizeof(Shared<Real>)}, items,
                                               blocks, vectorized, chunk,
                                               Search(problem, queue.limits));
  };
  if (problem.dtype == DType::kFloat64) return start.operator()<double, true>();
  problem.measure.is_angular() ? start.operator()<float, true>() : start.operator()<float, false>();
}

}  // namespace hipgrad::hip::neighbours
