// The bias's gradient in a box: beta times the staged incoming gradient, summed over any of its
// entries, its lines and its elements along a line.
//
// A thread adds up vectors at one place of the result. The splits of a sum take turns at its lines
// or at the vectors of each line, whichever are more.
#pragma once

#include "hip/common/reduce.h"
#include "hip/gemm/box_product.h"

namespace hipgrad::hip::gemm {

template <class T>
class BoxBiasGradient {
 public:
  using Real = RealOf<T>;

  BoxBiasGradient() = default;
  BoxBiasGradient(const BoxWork& work, const BoxLayout& layout, int first_thread)
      : first_thread_(first_thread),
        grad_(layout.inputs[kThird]),
        lines_(work.inputs[kThird].lines),
        beta_(static_cast<Real>(work.beta)) {
    const BoxLayout::Output& jobs = layout.outputs[kThird];
    const BoxOutput& output = work.outputs[kThird];
    sums_entries_ = output.entries == kNoAxis;
    sums_lines_ = output.rows == kNoAxis;
    sums_along_ = output.columns == kNoAxis;
    by_across_ = SmallDivider(jobs.count.across);
    by_down_ = SmallDivider(jobs.count.down);
    by_entries_ = SmallDivider(jobs.count.entries);
    jobs_ = jobs.count.all();
    splits_ = jobs.splits;
    splits_along_ = jobs.splits_along;
    const int line_stride = sums_lines_ ? grad_.pitch : grad_.entry_pitch;
    split_stride_ = jobs.splits_along ? kVectorBytes : line_stride;
    other_stride_ = jobs.splits_along ? line_stride : kVectorBytes;
    result_at_ = jobs.at;
    result_pitch_ = jobs.pitch;
    unrounded_ = jobs.element_bytes != sizeof(T);
    slots_at_ = jobs.slotted ? jobs.slots_at : 0;
    aligned_ = work.size[output.columns] % kWidth == 0;
  }

  HIPGRAD_DEVICE void run(Pass pass, const BoxStep& step, int skew) const {
    const int count = jobs_ * (pass == Pass::kFromSlots ? 1 : splits_);
    int index = rotated(opaque(threadIdx.x), first_thread_, blockDim.x);
    if (index >= count) return;
    const BoxPart part = step.parts[kThird];
    const int entries = step.extents[kEntry], lines = step.extents[lines_];
    Slot* const slots = shared_at<Slot>(slots_at_);
#pragma unroll 1
    for (; index < count; index += blockDim.x) {
      int split = index;
      const int along = take_digit(split, by_across_) * kVectorBytes;
      const int line = take_digit(split, by_down_), entry = take_digit(split, by_entries_);
      if (along >= part.bytes || line >= lines || entry >= entries) continue;
      Values sums{};
      if (pass != Pass::kFromSlots) {
        const int corner = grad_.at + entry * grad_.entry_pitch + line * grad_.pitch + along;
        // The bytes over which the sum goes, from line to line and along a line.
        const int down = sums_entries_ ? (part.lines - line) * grad_.pitch
                         : sums_lines_ ? lines * grad_.pitch
                                       : 1;
        const int across = sums_along_ ? +part.bytes : 1;
        const int inner = splits_along_ ? +across : +down, outer = splits_along_ ? +down : +across;
#pragma unroll 1
        for (int first = corner; first < corner + outer; first += other_stride_)
          add<T>(sums, first + split * split_stride_, first + inner, splits_ * split_stride_);
      }
      if (slots_at_ != 0) {
        if (pass != Pass::kFirstSums) {
          const int all = jobs_ * splits_, stride = pass == Pass::kFromSlots ? jobs_ : all;
          add<Real>(sums, slots_at_ + index * sizeof(Slot), slots_at_ + all * sizeof(Slot),
                    stride * sizeof(Slot));
        }
        if (pass != Pass::kFromSlots) {
          slots[index] = Slot::of(sums);
          continue;
        }
      }
      const int row = result_at_ + skew + (entry * by_down_.divisor + line) * result_pitch_;
      const int column = along / sizeof(T), present = (part.bytes - along) / sizeof(T);
      if (sizeof(T) == 2 && unrounded_) {
        write(shared_at<Real>(row) + column, sums, present);
      } else {
        write(shared_at<T>(row) + column, sums, present);
      }
    }
  }

 private:
  static constexpr int kWidth = kVectorWidth<T>;
  using Slot = Vector<Real, kWidth>;
  using Values = Array<Real, kWidth>;

  // Adds the vectors that are `stride` bytes apart, from `at` up to `end`.
  template <class Stored>
  static HIPGRAD_DEVICE void add(Values& sums, int at, int end, int stride) {
    constexpr int kBatch = 4;
    using Loaded = Vector<Stored, kWidth>;
#pragma unroll 1
    for (; at + (kBatch - 1) * stride < end; at += kBatch * stride) {
      Array<Loaded, kBatch> terms;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) terms[b] = *shared_at<Loaded>(at + b * stride);
#pragma unroll
      for (const Loaded& term : terms.item) sums = Plus{}(sums, term.values());
    }
#pragma unroll 1
    for (; at < end; at += stride)
      sums = Plus{}(sums, Loaded::load(shared_at<Stored>(at)).values());
  }

  template <class Stored>
  HIPGRAD_DEVICE void write(Stored* target, Values sums, int present) const {
    if (sums_along_) {
      Real total = sums[0];
#pragma unroll
      for (int e = 1; e < kWidth; ++e) total += sums[e];
      *target = narrow<Stored>(beta_ * total);
      return;
    }
#pragma unroll
    for (Real& sum : sums.item) sum *= beta_;
    if (aligned_) return Vector<Stored, kWidth>::of(sums).store(target);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (e < present) target[e] = narrow<Stored>(sums[e]);
    }
  }

  int first_thread_ = 0;
  BoxLayout::Input grad_{};
  int lines_ = 0;  // an axis
  Real beta_ = 0;
  int sums_entries_ = 0, sums_lines_ = 0, sums_along_ = 0;
  // From its least significant digit on, a job's number gives its vector, line, entry and split.
  SmallDivider by_across_{1}, by_down_{1}, by_entries_{1};
  int jobs_ = 0, splits_ = 0, splits_along_ = 0;
  int split_stride_ = 0, other_stride_ = 0;
  int result_at_ = 0, result_pitch_ = 0, slots_at_ = 0;  // `slots_at_` is 0 if there are none
  int unrounded_ = 0, aligned_ = 0;
};

}  // namespace hipgrad::hip::gemm
