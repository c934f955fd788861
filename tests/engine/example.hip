// A small user of the tile engine, for tests/test_engine.py and for docs/architecture.md.
//
// One block forms S = A B^T a tile at a time, and never stores it. Its epilogue keeps each row's
// maximum across the tiles, and feeds every tile to two further products, S B and S^T A, as the
// backward of a fused loss or of attention does.
#include "hip/common/element.h"
#include "hip/common/main_loop.h"

namespace hipgrad::hip {
namespace {

constexpr int kFeatures = 64;

// A has kSide rows, and B has a multiple of that. All arrays are contiguous.
template <class T, int kSide>
struct Example {
  static constexpr int kThreads = 2 * kSide;
  using Operand = Parts<OperandTile<T, kSide, kFeatures, true>>;
  using Scores = Parts<OperandTile<T, kSide, kSide, true>>;
  using Product = BlockProduct<T, kSide, kSide, kThreads, sizeof(T) == 2>;
  using Further = BlockProduct<T, kSide, kFeatures, kThreads, sizeof(T) == 2>;
  using Stages = Pipeline<2 * Operand::kBytes, 1, Array<char, Scores::kBytes>>;
  using Walk = RowOfTiles<kFeatures>;

  struct Loader {
    using A = Operand;
    using B = Operand;
    using Copies = BothCopies<PartsLoader<A, kThreads>, PartsLoader<B, kThreads>>;

    const T *a, *b;

    HIPGRAD_DEVICE void issue(Copies& copies, const Walk& step, const Stage<A, B>& stage) const {
      const T* tile = b + step.tile * kSide * kFeatures;
      copies.a.issue(stage.a, TileView<T>{a, kFeatures, kSide, kFeatures}, 0, stage.wants_a);
      copies.b.issue(stage.b, TileView<T>{tile, kFeatures, kSide, kFeatures}, 0, stage.wants_b);
    }
  };

  static HIPGRAD_DEVICE void store(Further& product, float* target) {
    product.for_each(
        [&](auto place, float sum) { target[place.row() * kFeatures + place.column()] = sum; });
  }

  struct Epilogue {
    Product* scores;
    float* of_columns;
    Further of_rows{};
    Array<Accumulators<T>, Product::kDown> largest{};  // of the absolute values

    // K takes a single step, so each step completes a tile.
    HIPGRAD_DEVICE void on_operands(const Walk& step, Operand a, Operand b) {
      const Scores tile{Stages::kept().item};
      scores->store_as_operand(tile);
      of_rows.add(tile, b.transposed());
      Further of_tile;
      of_tile.add(tile.transposed(), a.transposed());
      store(of_tile, of_columns + step.tile * kSide * kFeatures);
    }

    HIPGRAD_DEVICE void after_tile(const Walk& /*step*/) {
      scores->for_each([&](auto place, float sum) {
        largest[place.i][place.e] = fmax(largest[place.i][place.e], fabs(sum));
      });
    }
  };
};

// Several lanes share a row, and each writes its maximum to its own columns of `largest`.
template <class T, int kSide, class E = Example<T, kSide>>
HIPGRAD_KERNEL(E::kThreads, 1)
example_kernel(Slice<E::kThreads> slice, typename E::Stages stages, typename E::Loader loader,
               int tiles, float* largest, float* of_rows, float* of_columns) {
  slice.wait_for_previous_kernel();
  typename E::Product scores;
  typename E::Epilogue epilogue{&scores, of_columns};
  main_loop(stages, typename E::Walk{tiles, kFeatures}, loader, scores, epilogue);
  E::store(epilogue.of_rows, of_rows);
  scores.for_each([&](auto place, float /*sum*/) {
    largest[place.row() * kSide + place.column()] = epilogue.largest[place.i][place.e];
  });
}

}  // namespace

// The operands are float16 for a side of 128, and float32 for a side of 64. It runs on the default
// stream of the first device.
extern "C" [[gnu::visibility("default")]] void run_example(const char* built, int side, int tiles,
                                                           const void* a, const void* b,
                                                           float* largest, float* of_rows,
                                                           float* of_columns) {
  const Queue queue{device_at(0, built).limits.value_or(Limits{})};
  const auto run = [&]<class T, int kSide>() {
    using E = Example<T, kSide>;
    const typename E::Stages stages(queue.limits);
    const typename E::Loader loader{static_cast<const T*>(a), static_cast<const T*>(b)};
    launch<example_kernel<T, kSide>>(queue, {1, E::kThreads, stages.shared_bytes()}, stages, loader,
                                     tiles, largest, of_rows, of_columns);
  };
  side == 128 ? run.operator()<Half, 128>() : run.operator()<float, 64>();
}

}  // namespace hipgrad::hip
