// How the refinement reads a query's summaries. docs/error-bounds.md has the reasons. A reader has:
//
//   first(summary), second(summary)   the two stored values
//   member(summary)                   the first member that the first value covers
//   lowest_of_second(summary, ...)    a lower bound on the indices that the second value covers
//   rank(position, summary)           the key by which the first k summaries are chosen, or none
//   position_of(rank)
//   set_last_taken(rank)              takes the k-th of those keys
//   set_first_limit(limit)            takes the k-th exact key among the first k summaries' points
//   admits(...)                       decides on a point that the search of a whole group has found
//   is_final()                        says whether the groups that it cannot rule out are few
//   may_beat(stored, limit)           says whether a point with this index and stored value, or
//                                     larger ones, may be a neighbour beside the k-th exact key
#pragma once

#include "hip/neighbours/direct_key.h"
#include "hip/neighbours/filter.h"

namespace hipgrad::hip::neighbours {

struct Refinement {
  Chunk chunk;
  SummaryLayout layout;
  Summaries kind;
  int lanes_log2;
  uint32_t member_mask;
  // Squared distances are multiplied by this factor, which is below 1, to allow for the rounding
  // errors of the filter's sum and of the refinement's sum.
  float slack;

  Refinement(const Problem& problem, const Chunk& tiles, Summaries summaries, SummaryLayout order)
      : chunk(tiles),
        layout(order),
        kind(summaries),
        lanes_log2(log2_of(refining_lanes(problem))),
        member_mask(chunk.member_mask()),
        slack(std::max(1 - static_cast<float>(problem.features + 8) * 0x1p-23F, 0x1p-20F)) {}

  HIPGRAD_DEVICE int64_t point_at(int position, int member) const {
    return layout.group_at(position) + int64_t{member} * chunk.groups;
  }
};

enum class Admission : uint8_t { kAdmitted, kRuledOut, kUndecided };

// Reads lower bounds.
template <bool kIsAngular>
class BoundReader {
 public:
  static constexpr bool kAngular = kIsAngular;
  using Real = float;
  using Stored = Summary;
  using Item = Key<uint32_t>;

  HIPGRAD_DEVICE BoundReader(const Refinement& work, int64_t /*entry*/, int /*local*/)
      : mask_(work.member_mask), slack_(work.slack) {}

  HIPGRAD_DEVICE uint32_t first(Summary summary) const { return summary.first; }
  HIPGRAD_DEVICE uint32_t second(Summary summary) const { return summary.second; }
  HIPGRAD_DEVICE int member(Summary summary) const { return summary.first & mask_; }
  HIPGRAD_DEVICE int64_t lowest_of_second(Summary /*summary*/, const Refinement& work,
                                          int position) const {
    return work.point_at(position, 0);
  }

  HIPGRAD_DEVICE Item rank(const Refinement& /*work*/, int position, Summary summary) const {
    return is_none(summary.first) ? Item::none()
                                  : Item{static_cast<uint32_t>(position), summary.first};
  }
  HIPGRAD_DEVICE int position_of(const Refinement& /*work*/, Item rank) const { return rank.index; }
  HIPGRAD_DEVICE void set_last_taken(Item /*rank*/) {}
  HIPGRAD_DEVICE void set_first_limit(Item /*limit*/) {}
  HIPGRAD_DEVICE bool is_final() const { return false; }
  HIPGRAD_DEVICE Admission admits(const Search& /*search*/, const Query& /*query*/, Item /*exact*/,
                                  Item /*first*/) const {
    return Admission::kAdmitted;
  }

  HIPGRAD_DEVICE bool may_beat(Item stored, Item limit) const {
    const uint32_t bound = stored.value & ~mask_;
    const uint32_t least = !kAngular ? bit_cast<uint32_t>(bit_cast<float>(bound) * slack_) : bound;
    return !is_none(stored.value) && Item{stored.index, least} < limit;
  }

 private:
  // The direct filter's bound is NaN if it covers no point, and the others have all bits set.
  HIPGRAD_DEVICE bool is_none(uint32_t bound) const {
    return !kAngular ? (bound & ~mask_) > kInfinityBits : bound == UINT32_MAX;
  }

  uint32_t mask_;
  float slack_;
};

// Reads keys. If their errors are within the tolerance for ties, a point is ruled out by any k
// points that come before it in the order of the keys and the indices.
template <class RealType, bool kIsAngular>
class KeyReader {
 public:
  static constexpr bool kAngular = kIsAngular;
  using Real = RealType;
  using Bits = BitsOfReal<Real>;
  using Stored = KeySummary<Bits>;
  using Item = Key<Bits>;

  HIPGRAD_DEVICE KeyReader(const Refinement& work, int64_t entry, int local)
      : slack_(work.slack), is_direct_(work.kind == Summaries::kDirectKeys) {
    if (is_direct_) return;
    if (const EqualPoints& copies = work.chunk.copies; copies.apart != nullptr)
      apart_ = copies.apart + entry * copies.entry_stride;
    const EntryRecord& record = work.chunk.records[entry];
    query_ = work.chunk.errors[local];
    largest_ = bit_cast<float>(record.largest);
    share_ = bit_cast<float>(record.threshold_share);
  }

  HIPGRAD_DEVICE Bits first(Stored summary) const { return summary.first; }
  HIPGRAD_DEVICE Bits second(Stored summary) const { return LeastKeys<Bits>::second_of(summary); }
  HIPGRAD_DEVICE int member(Stored summary) const { return LeastKeys<Bits>::member_of(summary); }
  HIPGRAD_DEVICE int64_t lowest_of_second(Stored summary, const Refinement& work,
                                          int position) const {
    return work.point_at(position, second(summary) == summary.first ? member(summary) + 1 : 0);
  }

  // An unknown key cannot rule out another point.
  HIPGRAD_DEVICE Item rank(const Refinement& work, int position, Stored summary) const {
    if (summary.first == ~Bits{0} || (kAngular && summary.first <= kUnknownKey<Bits>))
      return Item::none();
    return {static_cast<Bits>(work.point_at(position, member(summary))), summary.first};
  }
  HIPGRAD_DEVICE int position_of(const Refinement& work, Item rank) const {
    return work.layout.position_of(static_cast<int>(rank.index) % work.chunk.groups);
  }

  HIPGRAD_DEVICE void set_last_taken(Item rank) {
    constexpr float kMostOfSquare = 3.5F, kMostAngularShare = 1.4F;
    const auto square = static_cast<float>(bit_cast<Real>(rank.value));
    const bool is_accurate =
        !kAngular ? square < kMostSquare / 8 && thresholds_at(square) <= kMostOfSquare * square
                  : fmax(share_, query_.threshold / fma(query_.norm, query_.norm, kTinySquare)) <=
                        kMostAngularShare;
    last_ = is_accurate ? rank : Item::none();
  }
  HIPGRAD_DEVICE void set_first_limit(Item limit) { first_limit_ = limit; }
  HIPGRAD_DEVICE bool is_final() const { return last_.exists(); }

  // A point that was hidden in its group may only be taken if its own key does not rule it out.
  // Otherwise it could be returned without an equal point of a lower index. `first` is the key of
  // the group's first point.
  HIPGRAD_DEVICE Admission admits(const Search& search, const Query& query, Item exact,
                                  Item first) const {
    if (!(exact < first_limit_)) return Admission::kRuledOut;
    const bool is_first_copy = apart_ != nullptr && apart_[exact.index] == 0;
    if (is_first_copy || is_clearly_nearer(search, exact)) return Admission::kAdmitted;
    Bits key = first.value;
    if (is_direct_) {
      key = DirectKey<Real, kAngular>::of_pair(search, query, exact.index);
    } else if (are_equal(search, query, exact.index, last_.index)) {
      key = last_.value;
    } else if (!are_equal(search, query, exact.index, first.index)) {
      return Admission::kUndecided;
    }
    return last_ < Item{exact.index, key} ? Admission::kRuledOut : Admission::kAdmitted;
  }

  HIPGRAD_DEVICE bool may_beat(Item stored, Item limit) const {
    if (!stored.exists() || last_ < stored) return false;
    if constexpr (!kAngular) {
      // The current limit depends on the order of the work lists, which admits() must not.
      if (is_final()) limit = first_limit_;
      constexpr float kError = 1.25F * kKeyTolerance;
      const float square = fmin(bit_cast<float>(stored.value), kLargest<float>);
      const float least = fmax(fma(-kError, square + thresholds_at(square), square), 0.0F);
      return Item{stored.index, bit_cast<Bits>(least * slack_)} < limit;
    }
    return true;
  }

 private:
  // Whether a point's key is certainly below the k-th. The direct keys know no norms, so for an
  // inner product they cannot tell.
  HIPGRAD_DEVICE bool is_clearly_nearer(const Search& search, Item exact) const {
    const Real margin = Real{3e-5} + (1 - slack_);
    if (!first_limit_.exists()) return false;
    if (search.kind == Measure::kInnerProduct) {
      return !is_direct_ && from_ordered(exact.value) < from_ordered(first_limit_.value) -
                                                            margin * query_.norm * sqrt(largest_);
    }
    const Real limit = bit_cast<Real>(first_limit_.value);
    return bit_cast<Real>(exact.value) < limit - margin * (kAngular ? 1 : limit);
  }

  static HIPGRAD_DEVICE bool are_equal(const Search& search, const Query& query, int64_t a,
                                       int64_t b) {
    const auto at = [&](int64_t point, int f) {
      return coordinate<Real>(search, search.gallery,
                              query.gallery_offset + point * search.gallery.row_stride, f);
    };
    bool equal = true;
#pragma unroll 4
    for (int f = 0; f < search.features; ++f) equal &= at(a, f) == at(b, f);
    return equal;
  }

  // Bounds the sum of the thresholds of the query and of a point within this squared distance.
  HIPGRAD_DEVICE float thresholds_at(float square) const {
    const float norm = kRoundedUp * (query_.norm + sqrt(square));
    return query_.threshold + fmin(largest_, share_ * fma(norm, norm, kTinySquare));
  }

  float slack_;
  bool is_direct_;
  const int* apart_ = nullptr;  // as in EqualPoints
  QueryError query_{};
  float largest_ = 0, share_ = 0;
  Item last_ = Item::none(), first_limit_ = Item::none();
};

}  // namespace hipgrad::hip::neighbours
