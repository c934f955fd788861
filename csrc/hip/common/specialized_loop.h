// The main loop with warp specialization, for a product on WGMMA.
//
// The copies of a large tile take nearly as long to issue as its products take to run, and a wave
// that is busy with them lets the matrix cores run dry. So a further warpgroup, the producer, takes
// the loader. It runs the same loop as the consumers do, and meets them at its barriers.
#pragma once

#include "hip/common/main_loop.h"

namespace hipgrad::hip {

// A specialized block has this many threads after its consumers.
inline constexpr int kProducerThreads = 128;

namespace engine {

template <class Loader>
struct NoCopies {
  using A = typename Loader::A;
  using B = typename Loader::B;
  struct Copies {
    HIPGRAD_DEVICE void commit() {}
  };

  template <class Walk>
  HIPGRAD_DEVICE void issue(Copies& /*copies*/, const Walk& /*step*/, Stage<A, B> /*stage*/) {}
};

// The producer's epilogue.
struct NoResults {
  template <class Walk>
  HIPGRAD_DEVICE void after_tile(const Walk& /*step*/) const {}
};

}  // namespace engine

// Runs a RowOfTiles in a block of two consumer warpgroups and the producer, as the last thing that
// the block does. `make_loader()` gives a loader for kProducerThreads threads that only copies, and
// `make_epilogue(sums)` an epilogue that has no barrier.
template <class Sums, class Stages, class Walk, class MakeLoader, class MakeEpilogue>
HIPGRAD_DEVICE void specialized_loop(Stages stages, Walk walk, MakeLoader make_loader,
                                     MakeEpilogue make_epilogue) {
  constexpr int kConsumers = 256, kProducerRegisters = 56, kConsumerRegisters = 224;
  static_assert(Sums::Product::kWgmma && Sums::Product::kWaves * kWave == kConsumers);
  if (threadIdx.x >= kConsumers) {
    set_warpgroup_registers<kProducerRegisters, false>();
    auto loader = make_loader();
    NoProducts<typename Sums::Product> nothing;
    main_loop(stages, walk, loader, nothing, engine::NoResults{});
  } else {
    set_warpgroup_registers<kConsumerRegisters, true>();
    engine::NoCopies<decltype(make_loader())> loader;
    Sums sums;
    main_loop(stages, walk, loader, sums, make_epilogue(sums));
  }
}

}  // namespace hipgrad::hip
