// Copies one operand's part of a box between global and shared memory, as box.h lays it out. It
// works on bytes, so one copy of the code serves all of a kernel's operands.
#pragma once

#include "hip/common/box_index.h"

namespace hipgrad::hip {

// All threads of the block call load() and store(), with the operand's offset at the box's corner.
// Their template arguments are the least and the most bytes that the operand's elements can have.
class StagedOperand {
 public:
  StagedOperand() = default;

  StagedOperand(const Box& box, int operand, const Staging& staging)
      : data_(static_cast<char*>(const_cast<void*>(box.operand(operand).data))),
        end_(data_),
        element_bytes_(box.operand(operand).element_bytes),
        at_(staging.at),
        skew_mask_(staging.vectorized ? kVectorBytes - 1 : 0),
        unit_bytes_(staging.unit * element_bytes_),
        extent_(staging.length / staging.unit),
        cut_index_(box.cut_index(staging.last_dim)),
        aligned_(staging.aligned),
        step_bytes_(staging.step * element_bytes_) {
    if (data_ == nullptr) return;
    const int skew = staging.aligned ? 0 : kVectorBytes - element_bytes_;
    pieces_ = SmallDivider(staging.vectorized
                               ? ceil_div(staging.length * element_bytes_ + skew, kVectorBytes)
                               : staging.length);
    reach_ = staging.length * element_bytes_ + kVectorBytes;
    for (int index = 0; index < staging.outer_rank; ++index) {
      const int dim = staging.outer[index];
      reach_ += (box.extent(dim) - 1) * box.dims()[dim].stride[operand] * element_bytes_;
      segments_.add(
          box.extent(dim), box.cut_index(dim),
          {box.dims()[dim].stride[operand] * element_bytes_, staging.pitch[dim] * element_bytes_});
    }
    end_ += (last_offset(box.dims(), operand) + 1) * element_bytes_;
  }

  constexpr bool exists() const { return data_ != nullptr; }

  // Where the element at the box's corner is in shared memory.
  HIPGRAD_DEVICE char* staged(int64_t corner) const { return dynamic_shared() + start(corner); }

  // Call await_copies() before the barrier that follows.
  template <int kLeast, int kMost = kLeast>
  HIPGRAD_DEVICE void load(int64_t corner, BoxCounts counts) const {
    const Part part = part_of(corner, counts);
    if (skew_mask_ == 0) return copy_elements<true, kLeast, kMost>(part);
    // At the start and the end of a tensor, an aligned vector may reach outside the storage.
    if (!aligned_ && (part.global - data_ < kVectorBytes || end_ - part.global < reach_)) {
      return load_within_bounds(part);
    }
    const Piece origin = vector_of(0, {{}, true}, part);
    with_vectors(part, [&](auto piece_at) {
      constexpr int kBatch = VectorCopy::kBatch;
      const int count = piece_count();
#pragma unroll 1
      for (int first = threadIdx.x; first < count; first += kBatch * blockDim.x) {
        VectorCopy copies[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          const int index = first + b * blockDim.x;
          const Piece piece = piece_at(index);
          const bool wanted = index < count && piece.inside && piece.along < part.bytes;
          // Behind a branch, each load of a batch would wait for the previous load. So in a batch,
          // an out-of-bounds copy is not skipped, but copies the box's first vector again.
          if (kBatch == 1 && !wanted) continue;
          copies[b].start(dynamic_shared() + (wanted ? piece.shared : origin.shared),
                          wanted ? piece.global : origin.global);
        }
#pragma unroll
        for (const VectorCopy& copy : copies) copy.finish();
      }
    });
  }

  template <int kLeast, int kMost = kLeast>
  HIPGRAD_DEVICE void store(int64_t corner, BoxCounts counts) const {
    const Part part = part_of(corner, counts);
    if (skew_mask_ == 0) return copy_elements<false, kLeast, kMost>(part);
    with_vectors(part, [&](auto piece_at) {
      const int count = piece_count();
#pragma unroll 2
      for (int index = threadIdx.x; index < count; index += blockDim.x) {
        const Piece piece = piece_at(index);
        if (piece.inside && piece.along >= 0 && piece.along + kVectorBytes <= part.bytes)
          copy<kVectorBytes>(piece.global, dynamic_shared() + piece.shared);
      }
    });
    if (!aligned_) store_ends<kLeast>(part);
  }

 private:
  using Segments = BoxIndexer<int64_t, 2, kBoxRank - 1>;  // bytes in global and in shared memory

  // The operand's part of one box.
  struct Part {
    char* global;
    int shared, bytes;  // `bytes` is the length of each segment
    BoxCounts counts;
  };
  // The unit of a copy: an element or an aligned vector. It starts `along` bytes into its segment.
  // `along` is negative if the segment starts in the middle of the vector.
  struct Piece {
    char* global;
    int shared, along;
    bool inside;
  };

  template <int kBytes>
  struct alignas(kBytes) Bytes {
    std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>
        word[kBytes < 4 ? 1 : kBytes / 4];
  };

  template <int kBytes>
  static HIPGRAD_DEVICE void copy(char* target, const char* source) {
    *reinterpret_cast<Bytes<kBytes>*>(target) = *reinterpret_cast<const Bytes<kBytes>*>(source);
  }

  HIPGRAD_DEVICE int start(int64_t corner) const {
    return at_ + (reinterpret_cast<uintptr_t>(data_ + corner * element_bytes_) & skew_mask_);
  }
  HIPGRAD_DEVICE Part part_of(int64_t corner, BoxCounts counts) const {
    return {data_ + corner * element_bytes_, start(corner),
            unit_bytes_ * std::min(extent_, counts[cut_index_]), counts};
  }
  HIPGRAD_DEVICE int piece_count() const { return segments_.count() * pieces_.divisor; }

  static HIPGRAD_DEVICE Piece vector_of(int index, const Segments::Found& segment,
                                        const Part& part) {
    const int begin = part.shared + static_cast<int>(segment.offset[1]);
    const int along = index * kVectorBytes - (begin & (kVectorBytes - 1));
    return {part.global + (segment.offset[0] + along), begin + along, along, segment.inside};
  }

  HIPGRAD_DEVICE Piece vector_at(int index, const Part& part) const {
    const int segment = pieces_(index);
    return vector_of(index - segment * pieces_.divisor, segments_(segment, part.counts), part);
  }

  // Calls `f` with vector_at(), or with a cheaper equivalent if the segments have few dimensions.
  template <class F>
  HIPGRAD_DEVICE void with_vectors(const Part& part, F f) const {
    if (segments_.count() == 1) {
      f([&](int index) { return vector_of(index, {{}, true}, part); });
    } else if (segments_.is_linear()) {
      const auto linear = segments_.linear(part.counts);
      const SmallDivider pieces = pieces_;
      f([&](int index) {
        const int segment = pieces(index);
        return vector_of(index - segment * pieces.divisor, linear(segment), part);
      });
    } else {
      f([&](int index) { return vector_at(index, part); });
    }
  }

  HIPGRAD_DEVICE void load_within_bounds(const Part& part) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < piece_count(); index += blockDim.x) {
      const Piece piece = vector_at(index, part);
      if (!piece.inside || piece.along >= part.bytes) continue;
      if (piece.global >= data_ && piece.global + kVectorBytes <= end_) {
        copy_async(dynamic_shared() + piece.shared, piece.global);
        continue;
      }
#pragma unroll 1
      for (int byte = 0; byte < kVectorBytes; ++byte) {
        if (piece.global + byte >= data_ && piece.global + byte < end_)
          dynamic_shared()[piece.shared + byte] = piece.global[byte];
      }
    }
  }

  // Stores the misaligned ends of the segments, with one thread for each segment. The bytes before
  // the first aligned vector go in stores of 1, 2, 4 and 8 bytes, and the bytes after the last
  // aligned vector in stores of 8, 4, 2 and 1. No store is smaller than an element.
  template <int kLeast>
  HIPGRAD_DEVICE void store_ends(const Part& part) const {
#pragma unroll 1
    for (int segment = threadIdx.x; segment < segments_.count(); segment += blockDim.x) {
      const auto found = segments_(segment, part.counts);
      if (!found.inside) continue;
      int at = part.shared + static_cast<int>(found.offset[1]);
      const int end = at + part.bytes;
      char* const origin = part.global + (found.offset[0] - at);
      const auto put = [&]<int kBytes>(bool wanted) {
        if (kBytes < kLeast || !wanted || at + kBytes > end) return;
        copy<kBytes>(origin + at, dynamic_shared() + at);
        at += kBytes;
      };
      [&]<int... kSizes>(std::integer_sequence<int, kSizes...>) {
        (put.template operator()<kSizes>((at & kSizes) != 0), ...);
        at += (end - at) & -kVectorBytes;
        (put.template operator()<8 / kSizes>(true), ...);
      }(std::integer_sequence<int, 1, 2, 4, 8>{});
    }
  }

  // Calls `f` with the element size as a template argument.
  template <int kLeast, int kMost, class F>
  HIPGRAD_DEVICE void with_size(F f) const {
    if constexpr (kLeast < kMost) {
      if (element_bytes_ < kMost) return with_size<kLeast, kMost / 2>(f);
    }
    f.template operator()<kMost>();
  }

  HIPGRAD_DEVICE Piece element_at(int index, const Part& part) const {
    const int segment = pieces_(index), element = index - segment * pieces_.divisor;
    const auto found = segments_(segment, part.counts);
    const int along = element * element_bytes_;
    return {part.global + (found.offset[0] + element * step_bytes_),
            part.shared + static_cast<int>(found.offset[1]) + along, along,
            found.inside && index < piece_count() && along < part.bytes};
  }

  template <bool kLoad, int kLeast, int kMost>
  HIPGRAD_DEVICE void copy_elements(const Part& part) const {
    constexpr int kBatch = kLoad ? 4 : 1;  // loads in flight
#pragma unroll 1
    for (int first = threadIdx.x; first < piece_count(); first += kBatch * blockDim.x) {
      Piece pieces[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) pieces[b] = element_at(first + b * blockDim.x, part);
      with_size<kLeast, kMost>([&]<int kBytes>() {
        Bytes<kBytes> values[kBatch] = {};
        const auto global = [&](int b) {
          return reinterpret_cast<Bytes<kBytes>*>(pieces[b].global);
        };
        const auto shared = [&](int b) {
          return reinterpret_cast<Bytes<kBytes>*>(dynamic_shared() + pieces[b].shared);
        };
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (pieces[b].inside) values[b] = *(kLoad ? global(b) : shared(b));
        }
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (pieces[b].inside) *(kLoad ? shared(b) : global(b)) = values[b];
        }
      });
    }
  }

  char *data_ = nullptr, *end_ = nullptr;  // the operand's first byte, and the one after its last
  int element_bytes_ = 0, at_ = 0, skew_mask_ = 0;
  int unit_bytes_ = 0, extent_ = 1, cut_index_ = kBoxCuts;  // of a segment's last dimension
  bool aligned_ = false;
  int64_t step_bytes_ = 0;
  int64_t reach_ = 0;  // how many bytes past a box's corner its vectors may end
  // Divides by the most vectors in a segment, or by its elements if it is copied element by
  // element.
  SmallDivider pieces_{1};
  Segments segments_;
};

}  // namespace hipgrad::hip
