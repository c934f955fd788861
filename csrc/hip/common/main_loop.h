// The main loop of a matrix kernel: a software pipeline that multiplies one step's operands while
// later steps are loaded. It orders the copies, the barriers and WGMMA, and a kernel supplies the
// rest. "The tile engine" in docs/architecture.md has an example.
//
// The walk (walks.h) lists the steps. The sums are a BlockProduct, or one of sums.h.
//
// The loader names the operands' types, A and B, which are Parts. It also names Copies, the state
// of one step's loads, on which the main loop calls commit(). It has:
//
//   issue(copies, step, stage)  starts the copies that `stage` wants
//   on_arrival(step, stage)     is optional, and may rearrange what its own wave's asynchronous
//                               copies brought, before the step is multiplied
//
// A loader that computes its A operand copies only B, needs a walk that is not empty, and also has:
//
//   fetch(step)                 starts the loads of the step's inputs into registers
//   compute()                   returns the values for the inputs that were fetched last
//   store(values, a)            writes those values to the operand
//
// The epilogue has any of these hooks, which all threads call. The sums are complete up to and
// including the step.
//
//   on_operands(step, a, b)     may use the step's operands in further products
//   after_step()                may restart the sums; it also runs while the pipeline fills
//   after_tile(step)            takes the sums of a tile of a RowOfTiles, which are then cleared
#pragma once

#include "hip/common/pipeline.h"
#include "hip/common/product.h"
#include "hip/common/tile_loader.h"
#include "hip/common/walks.h"

namespace hipgrad::hip {

// The operands of one step in shared memory, and whether each is to be loaded.
template <class A, class B>
struct Stage {
  A a;
  B b;
  bool wants_a, wants_b;
};

// The Copies of a loader that copies both operands. Each is a TileLoader or a PartsLoader.
template <class OfA, class OfB>
struct BothCopies {
  OfA a;
  OfB b;

  HIPGRAD_DEVICE void commit() {
    a.commit();
    b.commit();
  }
};

// Copies each part of an operand. In global memory, the parts are `part_stride` apart.
template <class Operand, int kThreads>
class PartsLoader {
 public:
  template <class T>
  HIPGRAD_DEVICE void issue(Operand operand, TileView<T> view, int part_stride, bool wanted) {
#pragma unroll
    for (int part = 0; part < Operand::kCount; ++part, view.first += part_stride)
      loaders_[part].issue(operand[part], view, wanted);
  }

  HIPGRAD_DEVICE void commit() {
#pragma unroll
    for (auto& loader : loaders_.item) loader.commit();
  }

 private:
  Array<TileLoader<typename Operand::PartTile, kThreads>, Operand::kCount> loaders_;
};

// For a kernel that uses its sums only after the main loop.
struct NoHooks {};

// The sums of a loop that leaves the products to other waves, or to its epilogue.
template <class BlockSums>
struct NoProducts {
  using Product = BlockSums;

  template <class A, class B>
  HIPGRAD_DEVICE NoProducts products(A /*a*/, B /*b*/) const {
    return {};
  }
  template <int kSlice, int kSlices>
  HIPGRAD_DEVICE void start(int /*depth*/) const {}
  template <int kPending>
  HIPGRAD_DEVICE void await() const {}
};

namespace engine {

template <class Loader>
concept ComputesOperand = requires(Loader loader) { loader.compute(); };
template <class Loader, class... Arguments>
concept Rearranges =
    requires(Loader loader, Arguments... arguments) { loader.on_arrival(arguments...); };
template <class Epilogue, class... Arguments>
concept UsesOperands =
    requires(Epilogue epilogue, Arguments... arguments) { epilogue.on_operands(arguments...); };
template <class Epilogue>
concept FollowsSteps = requires(Epilogue epilogue) { epilogue.after_step(); };

// The operands of a step that uses `slot` of the ring buffer.
template <class A, class B, class Stages, class Walk>
HIPGRAD_DEVICE Stage<A, B> stage_of(Stages stages, const Walk& step, int slot) {
  static_assert(A::kBytes + B::kBytes <= Stages::kStageBytes);
  char* const start = Stages::stage(slot);
  Stage<A, B> stage{{start}, {start + A::kBytes}, step.exists(), step.exists()};
  if constexpr (Walk::kHasSeveralTiles) {
    // If there is a stage for each step of a tile, then A stays where the first tile put it.
    const bool stays = step.length <= stages.stages() * A::kDepth;
    stage.a = {Stages::stage(stays ? std::max(step.k, 0) / A::kDepth : slot)};
    stage.wants_a &= !stays || step.tile == 0;
  }
  return stage;
}

template <int kIndex>
using Index = std::integral_constant<int, kIndex>;

}  // namespace engine

// Adds the products of the walk's steps to `sums`. All threads of the block must call it. It has a
// barrier before it first writes to the stages, but when it returns, other waves may still be
// reading them. A wave (with WGMMA, a warpgroup) that is `idle` skips its products, but not its
// loads.
template <class Stages, class Walk, class Loader, class Sums, class Epilogue = NoHooks>
HIPGRAD_DEVICE void main_loop(Stages stages, Walk walk, Loader& loader, Sums& sums,
                              Epilogue&& epilogue = {}, bool idle = false) {
  using A = typename Loader::A;
  using B = typename Loader::B;
  using engine::Index;
  constexpr bool kWgmma = Sums::Product::kWgmma, kComputes = engine::ComputesOperand<Loader>;
  constexpr bool kUsesOperands = engine::UsesOperands<Epilogue, Walk, A, B>;
  constexpr bool kCopies = !std::is_empty_v<typename Loader::Copies>;  // See specialized_loop.h.
  // Copies are issued while the matrix cores are busy. If nothing reads the sums within a tile
  // and there is a spare stage, a step's WGMMA runs on into the next step, whose copies go first.
  // Otherwise each step starts its WGMMA before its copies, and waits for it at its end.
  constexpr bool kRunsOn = kWgmma && Stages::kHasSpareStage && !kComputes && !kUsesOperands &&
                           !engine::FollowsSteps<Epilogue>;
  // A wave stalls at a WGMMA instruction while the matrix cores are busy. So computing an operand
  // overlaps with the products only if its phases come between slices of them.
  constexpr int kSlices = kWgmma && kComputes ? 3 : 1;
  // Publishing to WGMMA waits for all of a thread's loads. So a loop that computes an operand
  // publishes at the end of a step, before it fetches the next inputs.
  constexpr bool kPublishesEarly = kWgmma && kComputes;
  const auto await_next_step = [&] { stages.ahead() == 2 ? await_copies<1>() : await_copies<0>(); };

  if constexpr (kComputes) loader.fetch(walk);
  // The iterations in which `multiplying` is before the walk's start are the pipeline's prologue,
  // and only load.
  Walk loading = walk, multiplying = walk;
  multiplying.k -= stages.ahead() * A::kDepth;
  int slot = 0;
  // If two sets of sums are cleared in the loop and their products are conditional, nvcc waits
  // after each WGMMA instruction. Such a loop has a prologue of its own, and no idle waves.
  constexpr bool kPeels =
      kWgmma && Walk::kHasSeveralTiles && sizeof(Sums) > sizeof(typename Sums::Product);
  if constexpr (kPeels) {
    block_sync();
#pragma unroll 1
    for (; multiplying.k < 0; multiplying.advance(), slot = stages.next(slot)) {
      await_copies<1>();
      typename Loader::Copies copies;
      loader.issue(copies, loading, engine::stage_of<A, B>(stages, loading, slot));
      loading.advance();
    }
  }
#pragma unroll 1
  for (; multiplying.exists(); multiplying.advance(), slot = stages.next(slot)) {
    const bool is_full = kPeels || multiplying.k >= 0;
    // Within one tile, a single counter serves both positions, which saves a register.
    if (!Walk::kHasSeveralTiles) loading.k = multiplying.k + stages.ahead() * A::kDepth;
    const auto full = engine::stage_of<A, B>(stages, multiplying, stages.behind(slot));
    const auto empty = engine::stage_of<A, B>(stages, loading, slot);
    const auto products = sums.products(full.a, full.b);

    if constexpr (kCopies && !kPublishesEarly) await_next_step();
    if constexpr (kCopiesAsync && engine::Rearranges<Loader, Walk, Stage<A, B>>) {
      if (is_full) loader.on_arrival(multiplying, full);
    }
    if constexpr (kWgmma && kCopies && !kPublishesEarly) publish_to_wgmma();
    block_sync();

    const auto multiply = [&]<int kSlice>(Index<kSlice> /*slice*/) {
      if (kPeels || (is_full && !idle))
        products.template start<kSlice, kSlices>(multiplying.depth());
    };
    const auto compute = [&] {
      if constexpr (kPublishesEarly) {
        const auto values = loader.compute();
        multiply(Index<1>{});
        if (empty.wants_a) loader.store(values, empty.a);
        multiply(Index<2>{});
        await_next_step();
        publish_to_wgmma();
        if (loading.exists()) loader.fetch(loading);
      } else if constexpr (kComputes) {
        const auto values = loader.compute();
        if (loading.exists()) loader.fetch(loading);
        if (empty.wants_a) loader.store(values, empty.a);
      }
    };

    if constexpr (kWgmma && !kRunsOn) multiply(Index<0>{});
    typename Loader::Copies copies;
    loader.issue(copies, loading, empty);
    loading.advance();
    if constexpr (kWgmma && !kRunsOn) {
      compute();
    } else if constexpr (kComputes && kCopiesAsync) {
      // Half of the waves compute first while the other half multiply first, so that the matrix
      // cores always have work.
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn)
        turn == Sums::Product::wave_row() % 2 ? multiply(Index<0>{}) : compute();
    } else {
      multiply(Index<0>{});
    }
    if constexpr (kUsesOperands) {
      sums.template await<0>();
      if (is_full) epilogue.on_operands(multiplying, full.a, full.b);
    }
    if (stages.has_one_stage() && is_full && empty.wants_b) block_sync();
    copies.commit();
    if constexpr (!kCopiesAsync) compute();

    // If this wait were conditional, the compiler would wait after each WGMMA instruction.
    sums.template await<kRunsOn ? 1 : 0>();
    if constexpr (engine::FollowsSteps<Epilogue>) epilogue.after_step();
    if constexpr (Walk::kHasSeveralTiles) {
      if (multiplying.ends_tile()) {
        if constexpr (kRunsOn) sums.template await<0>();
        epilogue.after_tile(multiplying);
        sums = {};
      }
    }
  }
  if constexpr (kRunsOn) sums.template await<0>();
}

}  // namespace hipgrad::hip
