// The logits of half types on matrix cores, with their exponentials as the epilogue.
//
// A block takes one tile of tokens and a run of tiles of classes, and returns at once if all those
// tokens are ignored. The logits stay in float32 registers. A wave sums their exponentials over its
// strip of each row, and stores them as terms.
//
// In the forward, a token's logsumexp is not known yet. So its terms are relative to a guess, which
// is the target's logit. A strip whose terms would leave their type's range takes a shift of its
// own, and even_out.hip then rescales that token's terms. Shifts are whole powers of two, so
// rescaling is exact. bfloat16 needs it only for a loss above 33, but float16 always does.
//
// The kernel is bound by the matrix cores, and with a small width also by the exponentials.
#include "hip/common/row_vectors.h"
#include "hip/common/specialized_loop.h"
#include "hip/gemm/tile_loop.h"
#include "hip/linear_loss/waves.h"

namespace hipgrad::hip::linear_loss {
namespace {

template <class T, bool kIsLarge>
struct LossShape : gemm::TileShape<T, tile_size(kIsLarge), true> {
  // The large tile has a producer warpgroup for its copies.
  static constexpr int kCopiers = kIsLarge ? kProducerThreads : LossShape::kThreads;
  static constexpr int kAllThreads = LossShape::kThreads + (kIsLarge ? kProducerThreads : 0);
};

template <class S>
struct TilesArgs {
  Chunk chunk;
  typename S::Stages stages;
  BandOrder<16> order;
  int run;  // how many tiles a block takes
  // Logits are in units of log(2). A product times `gain` is a logit, or with a softcap, twice the
  // argument of tanh.
  float gain, softcap;
};

// The corner of a block's first tile, within the chunk.
struct Corner {
  int token, column;
};

template <class S, class T = typename S::Element>
class LogitsLoader {
 public:
  using A = typename S::template A<true>;
  using B = typename S::template B<true>;
  using Classes = typename RowVectors<typename S::Product>::template Permuted<typename B::PartTile>;
  using Copies =
      BothCopies<TileLoader<typename A::PartTile, S::kCopiers>, TileLoader<Classes, S::kCopiers>>;

  HIPGRAD_DEVICE LogitsLoader(const Chunk& chunk, Corner corner)
      : input_(static_cast<const T*>(chunk.input) + corner.token * chunk.input_pitch),
        weight_(static_cast<const T*>(chunk.weight) +
                (chunk.first_class + corner.column) * chunk.weight_pitch),
        input_pitch_(chunk.input_pitch),
        weight_pitch_(chunk.weight_pitch),
        tokens_(count_below(corner.token, chunk.tokens, S::kRows)),
        classes_(chunk.classes - corner.column) {}

  HIPGRAD_DEVICE void issue(Copies& copies, const RowOfTiles<S::kDepth>& step,
                            const Stage<A, B>& stage) const {
    const int first = step.tile * S::kColumns;
    const uint32_t thread = threadIdx.x % S::kCopiers;
    copies = {decltype(copies.a)(thread), decltype(copies.b)(thread)};
    copies.a.issue(stage.a[0], {input_ + step.k, input_pitch_, tokens_, step.depth()},
                   stage.wants_a);
    copies.b.issue({stage.b[0]},
                   {weight_ + (first * weight_pitch_ + step.k), weight_pitch_,
                    count_below(first, classes_, S::kColumns), step.depth()},
                   stage.wants_b);
  }

 private:
  const T *input_, *weight_;
  int64_t input_pitch_, weight_pitch_;
  int tokens_, classes_;
};

template <class S, class T = typename S::Element>
class Exponentials {
 public:
  using Product = typename S::Product;
  using Rows = RowVectors<Product>;

  HIPGRAD_DEVICE Exponentials(const TilesArgs<S>& args, Corner corner, Product& logits)
      : args_(args), corner_(corner), logits_(logits) {}

  HIPGRAD_DEVICE void after_tile(const RowOfTiles<S::kDepth>& step) {
    const TilesArgs<S>& args = args_in_loop(args_);
    // This lane's first column. The opaque values keep addresses out of the main loop.
    const int first = opaque(corner_.column + step.tile * S::kColumns + Rows::first_line());
    const int first_token = opaque(corner_.token + Rows::row(0));
    const auto token = [&](int r) { return first_token + (Rows::row(r) - Rows::row(0)); };
#pragma unroll
    for (int batch = 0; batch < Rows::kRows; batch += kBatch) {
      Array<Guess, kBatch> guesses;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const Token& state = args.chunk.state[std::min(token(batch + b), args.chunk.tokens - 1)];
        guesses[b] = {state.shift, state.target};
      }
      if (batch == 0) transform(args, first);
#pragma unroll
      for (int b = 0; b < kBatch; ++b)
        finish_row(args, batch + b, token(batch + b), first, guesses[b]);
    }
  }

 private:
  // The state of this many rows is loaded at once. With 32 lanes there are few registers for it.
  static constexpr int kBatch = kWave == 64 ? Rows::kRows : 2;

  struct Guess {
    float shift;
    int target;
  };

  HIPGRAD_DEVICE void finish_row(const TilesArgs<S>& args, int r, int token, int first,
                                 Guess guess) {
    const Chunk& chunk = args.chunk;
    const bool counts = token < chunk.tokens && guess.target != kIgnored;
    hide(r, guess.target - chunk.first_class - first, chunk.classes - first);
    const float shift = chunk.strips != nullptr ? shift_for(r, guess.shift) : guess.shift;
    T* const terms = static_cast<T*>(chunk.terms) + (int64_t{token} * chunk.pitch + first);
    const int room = counts && chunk.terms != nullptr ? chunk.pitch - first : 0;
    float sum = args.softcap != 0 ? write_terms<true>(r, shift, terms, room, args.softcap)
                                  : write_terms<false>(r, shift, terms, room, 0);
    if (chunk.strips == nullptr) return;
    sum = across_row(sum, Plus{});
    auto* const strips = static_cast<Strip<float>*>(chunk.strips);
    if (counts && lane_id() % Rows::kLanes == 0 && first < chunk.classes)
      strips[int64_t{token} * chunk.strip_count + first / Rows::kSpan] = {shift, sum};
  }

  HIPGRAD_DEVICE float& at(int r, int v) { return Rows::value(logits_, r, v); }

  template <class Combine>
  static HIPGRAD_DEVICE float across_row(float value, Combine combine) {
    return reduce_lanes(value, Rows::kLanes, combine);
  }

  HIPGRAD_DEVICE void transform(const TilesArgs<S>& args, int first) {
    if (const auto* const bias = static_cast<const float*>(args.chunk.bias)) {
#pragma unroll
      for (int v = 0; v < Rows::kValues; ++v) {
        const int column = std::min(first + Rows::offset(v), args.chunk.classes - 1);
        const float term = bias[args.chunk.first_class + column];
#pragma unroll
        for (int r = 0; r < Rows::kRows; ++r) at(r, v) += term;
      }
    }
    logits_.for_each([&](auto /*place*/, float& logit) { logit *= args.gain; });
    if (args.softcap == 0) return;
    logits_.for_each([&](auto /*place*/, float& logit) {
      logit = fma(fast_inverse(flushing_exp2(logit) + 1), -2 * args.softcap, args.softcap);
    });
  }

  // Takes the target and the padding out of a row. Both count from this lane's first column.
  HIPGRAD_DEVICE void hide(int r, int target, int end) {
    if (static_cast<uint32_t>(target) >= Rows::kSpan && end >= Rows::kSpan) return;
#pragma unroll
    for (int v = 0; v < Rows::kValues; ++v) {
      if (Rows::offset(v) == target || Rows::offset(v) >= end) at(r, v) = -kInfinity<float>;
    }
  }

  HIPGRAD_DEVICE float shift_for(int r, float guess) {
    // Terms of up to 2^48 leave room in float32 for their sums, and for the token's factor.
    constexpr float kMostAbove = 48, kTop = std::is_same_v<T, Half> ? 14 : 0;
    Array<float, 2> maxima{-kLargest<float>, -kLargest<float>};
#pragma unroll
    for (int v = 0; v < Rows::kValues; ++v) maxima[v % 2] = fmax(maxima[v % 2], at(r, v));
    const float top = floorf(across_row(fmax(maxima[0], maxima[1]), Max{})), own = top - kTop;
    return top - guess <= kMostAbove ? guess : top - own == kTop ? own : top;
  }

  // Stores the vectors that start below `room`, and returns this lane's sum of exponentials.
  template <bool kIsCapped>
  HIPGRAD_DEVICE float write_terms(int r, float shift, T* terms, int room, float softcap) {
    const float inverse = kIsCapped ? fast_inverse(softcap) : 0;
    Array<float, 2> sums{};
#pragma unroll
    for (int v = 0; v < Rows::kValues; v += Rows::kWidth) {
      Array<float, Rows::kWidth> values;
#pragma unroll
      for (int e = 0; e < Rows::kWidth; ++e) {
        values[e] = flushing_exp2(at(r, v + e) - shift);
        sums[e % 2] += values[e];
        if constexpr (kIsCapped) {
          const float room_to_cap = fmax(softcap - fabs(at(r, v + e)), 0.0F) * inverse;
          values[e] *= room_to_cap * (2 - room_to_cap);
        }
      }
      const auto vector = Vector<T, Rows::kWidth>::of(values);
      if (Rows::offset(v) < room) vector.store(terms + Rows::offset(v));
    }
    return sums[0] + sums[1];
  }

  // NOLINTBEGIN(*-ref-data-members): They live for one block.
  const TilesArgs<S>& args_;
  Corner corner_;
  Product& logits_;
  // NOLINTEND(*-ref-data-members)
};

// Each wave answers this for itself, since a vote of the block would take LDS on AMD.
HIPGRAD_DEVICE bool are_ignored(const Chunk& chunk, int first, int count) {
  int counted = 0;
#pragma unroll
  for (int row = 0; row < count; row += kWave)
    counted += chunk.state[std::min(first + row + lane(), chunk.tokens - 1)].target != kIgnored;
  return reduce_lanes(counted, kWave, Plus{}) == 0;
}

template <class T, bool kIsLarge, class S = LossShape<T, kIsLarge>>
HIPGRAD_KERNEL(S::kAllThreads, S::kBlocks)
linear_loss_tiles_kernel(Slice<S::kAllThreads> slice, TilesArgs<S> args) {
  const auto place = args.order(slice.wait_and_group_by_chiplet().index);
  require_matrix_cores();
  const Chunk& chunk = args.chunk;
  if constexpr (RowVectors<typename S::Product>::kSpan != tile_strip(kIsLarge, kWave)) {
    stop_program("This architecture has another tile for the loss.");
  } else {
    const Corner corner{static_cast<int>(place[0]) * S::kRows,
                        static_cast<int>(place[1]) * args.run * S::kColumns};
    if (are_ignored(chunk, corner.token, S::kRows)) return;
    const int tiles = std::min(ceil_div(chunk.classes - corner.column, S::kColumns), args.run);
    const RowOfTiles<S::kDepth> walk{tiles, static_cast<int>(chunk.width)};
    const auto make_loader = [&] { return LogitsLoader<S>(chunk, corner); };
    const auto make_epilogue = [&](auto& logits) { return Exponentials<S>(args, corner, logits); };
    if constexpr (kIsLarge) {
      specialized_loop<typename S::Product>(args.stages, walk, make_loader, make_epilogue);
    } else {
      auto loader = make_loader();
      typename S::Product logits;
      main_loop(args.stages, walk, loader, logits, make_epilogue(logits));
    }
  }
}

template <class T, bool kIsLarge>
void launch_size(const Chunk& chunk, const Queue& queue) {
  using S = LossShape<T, kIsLarge>;
  const int run = tiles_per_block(chunk, kIsLarge, queue.limits);
  const int64_t down = ceil_div(chunk.tokens, S::kRows);
  const int64_t across = ceil_div(chunk.classes, run * S::kColumns);
  const double gain = chunk.scale * log2e * (chunk.softcap != 0 ? 2 / chunk.softcap : 1);
  const TilesArgs<S> args{
      chunk, typename S::Stages(queue.limits), {down, across},
      run,   static_cast<float>(gain),         static_cast<float>(chunk.softcap * log2e)};
  launch<linear_loss_tiles_kernel<T, kIsLarge>>(
      queue, {down * across, S::kAllThreads, args.stages.shared_bytes()}, args);
}

}  // namespace

void launch_tiles(const Chunk& chunk, bool is_large, const Queue& queue) {
  with_half(chunk.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) == 2 && kHasLargeTiles) {
      if (is_large) return launch_size<T, true>(chunk, queue);
    }
    launch_size<T, false>(chunk, queue);
  });
}

}  // namespace hipgrad::hip::linear_loss
