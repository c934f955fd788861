// Block-wide top-k selection: keeps the k least of the keys that a block's threads offer.
//
// Keys below a limit are appended to a buffer in shared memory. When the buffer is full, it is
// sorted, and its k-th key becomes the new limit. No two keys are equal, so the result does not
// depend on the order in which they arrive.
#pragma once

#include "hip/common/element.h"
#include "hip/neighbours/strategies.h"

namespace hipgrad::hip::neighbours {

// A sort key. `value` holds the bits of a non-negative float, which have the same order as the
// float itself, or those of ordered(). `index` breaks ties.
template <class Bits>
struct alignas(2 * sizeof(Bits)) Key {
  Bits index, value;

  static HIPGRAD_DEVICE Key none() { return {~Bits{0}, ~Bits{0}}; }
  HIPGRAD_DEVICE bool exists() const { return value != ~Bits{0}; }

  HIPGRAD_DEVICE bool operator<(const Key& other) const {
    if constexpr (sizeof(Bits) == 4) {
      return bit_cast<uint64_t>(*this) < bit_cast<uint64_t>(other);
    } else {
      return value < other.value || (value == other.value && index < other.index);
    }
  }
};

struct Least {
  template <class T>
  HIPGRAD_DEVICE T operator()(T a, T b) const {
    return b < a ? b : a;
  }
};

// The buffer is at the start of dynamic shared memory. Every method must be called by all threads
// of the block.
template <class Bits>
class Shortlist {
 public:
  using Item = Key<Bits>;

  static constexpr int bytes(int capacity) { return (capacity + 1) * sizeof(Item); }

  HIPGRAD_DEVICE explicit Shortlist(int capacity) : capacity_(capacity) {}

  HIPGRAD_DEVICE void reset(int k) {
    k_ = k;
    limit_ = Item::none();
    restart(0);
  }

  // Returns the k-th least key as of the last trim(), or Item::none() if there were fewer than k.
  HIPGRAD_DEVICE Item limit() const { return limit_; }
  // The size and the ranked keys are valid only immediately after trim().
  HIPGRAD_DEVICE int size() const { return size_; }
  HIPGRAD_DEVICE Item operator[](int rank) const {
    return rank < size_ ? keys()[rank] : Item::none();
  }

  template <size_t kCount>
  HIPGRAD_DEVICE void offer(Array<Item, kCount> offered) {
    while (true) {
      bool refused = false;
#pragma unroll
      for (Item& key : offered.item) {
        if (!(key < limit_)) continue;
        const int slot = atomicAdd(count(), 1);
        refused |= slot >= capacity_;
        if (slot >= capacity_) continue;
        keys()[slot] = key;
        key = Item::none();
      }
      if (!block_sync_any(refused)) return;
      trim();
    }
  }

  // Sorts the keys, and keeps the k least.
  HIPGRAD_DEVICE void trim() {
    const int held = std::min(*count(), capacity_);
    if (held == size_) return block_sync();
    sort(held);
    if (held >= k_) limit_ = keys()[k_ - 1];
    restart(std::min(held, k_));
  }

  // Finds the k least of key_of(0), ..., key_of(end - 1). Call this immediately after reset().
  template <int kBatch = 4, class KeyOf>
  HIPGRAD_DEVICE void scan(int end, KeyOf key_of) {
    const int thread = threadIdx.x, threads = blockDim.x;
    // A first pass distributes the keys over somewhat more than k slots, and finds each slot's
    // minimum. The k-th least of those minima is a limit that admits little more than k keys in the
    // main pass.
    const int slots = std::max(power_of_two_for(k_ + k_ / 2, capacity_), threads);
    if (end > 2 * slots) {
      for (int slot = thread; slot < slots; slot += threads) {
        Item least = Item::none();
#pragma unroll 1
        for (int first = slot; first < end; first += kBatch * slots) {
#pragma unroll
          for (int b = 0; b < kBatch; ++b) {
            const int at = first + b * slots;
            least = Least{}(least, key_of(at < end ? at : slot));
          }
        }
        keys()[slot] = least;
      }
      block_sync();
      sort(slots);
      limit_ = keys()[k_ - 1];
      limit_.index += limit_.exists() ? 1 : 0;
      block_sync();
    }
#pragma unroll 1
    for (int first = 0; first < end; first += kBatch * threads) {
      Array<Item, kBatch> batch;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int at = first + b * threads + thread;
        const Item key = key_of(std::min(at, end - 1));
        batch[b] = at < end ? key : Item::none();
      }
      offer(batch);
    }
    trim();
  }

 private:
  HIPGRAD_DEVICE Item* keys() const { return reinterpret_cast<Item*>(dynamic_shared()) + 1; }
  HIPGRAD_DEVICE int* count() const { return reinterpret_cast<int*>(dynamic_shared()); }

  HIPGRAD_DEVICE void restart(int size) {
    size_ = size;
    block_sync();
    if (threadIdx.x == 0) *count() = size;
    block_sync();
  }

  HIPGRAD_DEVICE void sort(int held) const {
    constexpr int kMostRanked = 64;
    held <= std::min<int>(blockDim.x, +kMostRanked) ? sort_by_rank(held) : sort_bitonic(held);
    block_sync();
  }

  // A rank sort: each thread finds its key's position by counting the keys that are less.
  HIPGRAD_DEVICE void sort_by_rank(int held) const {
    const int thread = threadIdx.x;
    const Item mine = thread < held ? keys()[thread] : Item::none();
    int rank = 0;
#pragma unroll 4
    for (int other = 0; other < held; ++other) rank += keys()[other] < mine ? 1 : 0;
    block_sync();
    if (thread < held) keys()[thread] = Item::none();
    block_sync();
    if (mine.exists()) keys()[rank] = mine;
  }

  // In this form of the bitonic network, every comparison moves the lesser key to the lower index.
  // So comparisons with positions from `held` on can be skipped, and no padding is needed.
  HIPGRAD_DEVICE void sort_bitonic(int held) const {
    const int pairs = power_of_two_for(held, capacity_) / 2;
#pragma unroll 1
    for (int half = 1; half <= pairs; half *= 2) {
#pragma unroll 1
      for (int apart = half; apart > 0; apart /= 2) {
        block_sync();
        for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
          const int low = pair + (pair & -apart),
                    high = low ^ (apart == half ? 2 * half - 1 : apart);
          if (high >= held) continue;
          const Item a = keys()[low], b = keys()[high];
          if (!(b < a)) continue;
          keys()[low] = b;
          keys()[high] = a;
        }
      }
    }
  }

  int capacity_, k_ = 0, size_ = 0;
  Item limit_;
};

}  // namespace hipgrad::hip::neighbours
