// The shared memory of a software pipeline: a ring buffer of stages, each of which holds the
// operands of one step. The number of stages depends on the card's shared memory.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "hip/common/integer.h"
#include "hip/platform/device.h"

namespace hipgrad::hip {

// The prefetch distance is at most this many steps.
inline constexpr int kMostStepsAhead = 2;

struct NothingKept {};

// kBlocks blocks should share a compute unit. Each keeps an object of type Kept before its stages.
// Asynchronous copies use up to kAsyncStages stages. Without kOnEveryCard, only cards with room for
// all of those may run the kernel.
template <int kStageSize, int kBlocks, class Kept = NothingKept,
          int kAsyncStages = kMostStepsAhead + 1, bool kOnEveryCard = true>
class Pipeline {
 public:
  static constexpr int kStageBytes = kStageSize;
  // Whether there is a stage beyond those that are loaded and multiplied. WGMMA can then still read
  // the previous step's operands when the next copy starts. A card must have room for all stages.
  static constexpr bool kHasSpareStage = kCopiesAsync && kAsyncStages > kMostStepsAhead + 1;

  // Asynchronous copies use as many stages as fit, and need at least two. For copies through
  // registers, the registers already act as one stage, and a second stage in shared memory only
  // saves a barrier. So that second stage is used only if kBlocks blocks still fit on a compute
  // unit.
  explicit Pipeline(const Limits& limits) {
    const int room = limits.shared_bytes / (kCopiesAsync ? 1 : kBlocks) - kKeptBytes;
    stages_ = kCopiesAsync ? std::min(room / kStageBytes, +kAsyncStages)
                           : (room >= 2 * kStageBytes ? 2 : 1);
    if (kIsFixed && stages_ < kAsyncStages)
      throw std::logic_error("hipgrad: the card has too little shared memory for this tile");
  }

  // The shared memory of a block that reuses the stages for `buffer_bytes` after its loop. A loop
  // with few `steps` leaves stages unused, and omitting those raises occupancy.
  int shared_bytes(int buffer_bytes = 0, int64_t steps = kAsyncStages) const {
    const int used = static_cast<int>(std::min<int64_t>(steps, stages_));
    return kKeptBytes + std::max(used * kStageBytes, buffer_bytes);
  }

  static HIPGRAD_DEVICE Kept& kept() { return *reinterpret_cast<Kept*>(dynamic_shared()); }
  static HIPGRAD_DEVICE char* stage(int slot) {
    return dynamic_shared() + kKeptBytes + slot * kStageBytes;
  }
  // The stages' memory, for use after the main loop and a barrier.
  template <class T>
  static HIPGRAD_DEVICE T* buffer() {
    return reinterpret_cast<T*>(stage(0));
  }

  HIPGRAD_DEVICE int stages() const { return kIsFixed ? kAsyncStages : stages_; }

  // The prefetch distance: how many steps' loads are in flight while one step is computed.
  HIPGRAD_DEVICE int ahead() const { return kCopiesAsync && stages() > 2 ? kMostStepsAhead : 1; }

  // Whether each step's operands overwrite the previous step's, which needs a barrier in between.
  HIPGRAD_DEVICE bool has_one_stage() const { return !kCopiesAsync && stages() == 1; }

  HIPGRAD_DEVICE int next(int slot) const {
    return kAtMostTwo ? slot ^ (stages() - 1) : slot + 1 == stages() ? 0 : slot + 1;
  }
  // The slot that is multiplied while `slot` is loaded.
  HIPGRAD_DEVICE int behind(int slot) const {
    return kAtMostTwo ? next(slot) : slot - ahead() + (slot < ahead() ? stages() : 0);
  }

 private:
  static constexpr bool kAtMostTwo = !kCopiesAsync || kAsyncStages == 2;
  // WGMMA needs its operands to start at a multiple of 1 KiB.
  static constexpr int kKeptBytes = std::is_empty_v<Kept> ? 0 : round_up(sizeof(Kept), 1024);
  static_assert(!kCopiesAsync || !kOnEveryCard ||
                2 * kStageBytes + kKeptBytes <= kLeastSharedBytes);
  // If every card has room for all stages, their number is a constant, which saves registers.
  static constexpr bool kIsFixed =
      kHasSpareStage || (kCopiesAsync && !kOnEveryCard) ||
      (kCopiesAsync && kAsyncStages * kStageBytes + kKeptBytes <= kLeastSharedBytes);

  int stages_;
};

}  // namespace hipgrad::hip
