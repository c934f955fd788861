#include "hip/common/box.h"

#include <numeric>
#include <utility>

#include "hip/common/integer.h"

namespace hipgrad::hip {
namespace {

// With a pitch that is a multiple of this, a column of a tile would lie in one or two banks.
constexpr int kConflictBytes = 64;

}  // namespace

Box::Box(Dims<kBoxOperands> dims, const std::array<BoxOperand, kBoxOperands>& operands)
    : dims_(std::move(dims)), operands_(operands), extent_(dims_.size(), 1) {
  for (int operand = 0; operand < kBoxOperands; ++operand) {
    if (operands_[operand].data == nullptr) continue;
    const auto stride = [&](int dim) { return dims_[dim].stride[operand]; };
    for (int dim = 0; dim < std::ssize(dims_); ++dim) {
      if (stride(dim) != 0 && dims_[dim].size > 1) orders_[operand].push_back(dim);
    }
    std::ranges::stable_sort(orders_[operand], {}, stride);
  }
}

int64_t Box::boxes_along(int dim) const { return ceil_div(dims_[dim].size, extent_[dim]); }

int64_t Box::boxes() const {
  int64_t count = 1;
  for (int dim = 0; dim < std::ssize(dims_); ++dim) count *= boxes_along(dim);
  return count;
}

int Box::volume() const {
  return std::reduce(extent_.begin(), extent_.end(), 1, std::multiplies{});
}

int Box::cut_index(int dim) const {
  const auto is_cut = [&](int d) { return dims_[d].size % extent_[d] != 0; };
  if (dim < 0 || !is_cut(dim)) return kBoxCuts;
  int index = 0;
  for (int d = 0; d < dim; ++d) index += is_cut(d) ? 1 : 0;
  return index;
}

std::vector<int> Box::select(std::vector<int> dims, const std::function<bool(int)>& test) {
  std::erase_if(dims, std::not_fn(test));
  return dims;
}

int Box::longest_of(const std::vector<int>& dims) const {
  return dims.empty() ? 0 : std::ranges::max(dims, {}, [&](int dim) { return extent_[dim]; });
}

bool Box::share_buffer(int operand, int source) {
  const BoxOperand &a = operands_[operand], &b = operands_[source];
  const auto skew = [](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % kVectorBytes;
  };
  const bool alike = b.data != nullptr && a.element_bytes == b.element_bytes &&
                     skew(a.data) == skew(b.data) &&
                     std::ranges::all_of(dims_, [&](const auto& dim) {
                       return dim.size == 1 || dim.stride[operand] == dim.stride[source];
                     });
  if (alike) buffer_of_[operand] = source;
  return alike;
}

Staging Box::lay_out(int operand) const {
  const int bytes = operands_[operand].element_bytes, width = kVectorBytes / bytes;
  const auto stride = [&](int dim) { return dims_[dim].stride[operand]; };

  // A segment extends over further dimensions while they are contiguous with it. It also ends where
  // its length would cause bank conflicts as a pitch, so that padding can follow it.
  Staging staging;
  bool aligned = is_aligned(operands_[operand].data, kVectorBytes);
  for (const int dim : orders_[operand]) {
    const int last = staging.last_dim;
    const bool continues =
        last < 0 || (staging.outer_rank == 0 && extent_[last] == dims_[last].size &&
                     stride(dim) == staging.length * staging.step &&
                     staging.length * bytes % kConflictBytes != 0);
    if (extent_[dim] > 1 && continues) {
      if (last < 0) staging.step = stride(dim);
      staging.last_dim = dim;
      staging.unit = staging.pitch[dim] = staging.length;
      staging.length *= extent_[dim];
      continue;
    }
    if (extent_[dim] > 1) staging.outer[staging.outer_rank++] = dim;
    aligned &= stride(dim) % width == 0;
  }
  staging.vectorized = staging.step == 1 && staging.length >= width && staging.last_dim >= 0;
  staging.aligned = staging.vectorized && aligned && staging.length % width == 0 &&
                    dims_[staging.last_dim].size * staging.unit % width == 0;

  // Misaligned segments need a gap between them, so that no vector holds elements of two segments.
  int span = staging.length + (staging.vectorized && !staging.aligned ? width - 1 : 0);
  for (int index = 0; index < staging.outer_rank; ++index) {
    const int dim = staging.outer[index];
    int pitch = span | 1;
    if (staging.vectorized) {
      pitch = span + static_cast<int>(((stride(dim) - span) % width + width) % width);
      if (pitch % (2 * width) == 0)
        pitch += width;  // A pitch of an odd number of vectors avoids bank conflicts.
    }
    staging.pitch[dim] = pitch;
    span = pitch * extent_[dim];
  }
  staging.bytes = round_up((span + (staging.aligned ? 0 : width - 1)) * bytes, kVectorBytes);
  return staging;
}

Staging Box::staging(int operand) const {
  if (operands_[operand].data == nullptr) return {};
  Staging staging = lay_out(operand);
  for (int earlier = 0; earlier < buffer_of_[operand]; ++earlier) {
    if (operands_[earlier].data != nullptr && buffer_of_[earlier] == earlier)
      staging.at += lay_out(earlier).bytes;
  }
  return staging;
}

int Box::shared_bytes() const {
  int bytes = 0;
  for (int operand = 0; operand < kBoxOperands; ++operand) {
    if (operands_[operand].data != nullptr && buffer_of_[operand] == operand)
      bytes += lay_out(operand).bytes;
  }
  return bytes;
}

bool Box::resize(int dim, int64_t extent) {
  if (extent * (volume() / extent_[dim]) > kBoxVolume) return false;
  const int before = std::exchange(extent_[dim], static_cast<int>(extent));
  int rank = 0, cuts = 0;
  for (size_t d = 0; d < dims_.size(); ++d) {
    rank += extent_[d] > 1 ? 1 : 0;
    cuts += extent_[d] > 1 && dims_[d].size % extent_[d] != 0 ? 1 : 0;
  }
  if (rank <= kBoxRank && cuts <= kBoxCuts) return true;
  extent_[dim] = before;
  return false;
}

// The next larger extent, which is at least `quarters` / 4 times the current extent unless the
// dimension ends first. It cuts the dimension into nearly equal parts. If the dimension is a whole
// number of sectors or vectors, so is each part.
int64_t Box::longer_extent(int dim, int quarters) const {
  const int64_t size = dims_[dim].size;
  int granule = 1;
  for (int operand = 0; operand < kBoxOperands; ++operand) {
    if (operands_[operand].data == nullptr || dims_[dim].stride[operand] != 1) continue;
    for (const int bytes : {kVectorBytes, kSectorBytes}) {
      const int elements = bytes / operands_[operand].element_bytes;
      if (size % elements == 0) granule = std::max(granule, elements);
    }
  }
  const int64_t wanted = round_up(ceil_div(extent_[dim] * quarters, 4), granule);
  return round_up(ceil_div(size, std::max<int64_t>(size / wanted, 1)), granule);
}

void Box::grow(const std::vector<Goal>& goals, const std::function<bool(const Box&)>& fits) {
  // Doubling the extents gets near the limit in few steps, and steps of 5/4 then use the remaining
  // room.
  for (const int quarters : {8, 5}) {
    for (uint32_t stuck = 0;;) {
      int chosen_goal = -1, chosen_dim = 0;
      int64_t shortest = INT64_MAX;
      for (int index = 0; index < std::ssize(goals); ++index) {
        int64_t length = 1;
        const auto open = std::ranges::find_if(goals[index].dims, [&](int dim) {
          length *= extent_[dim];
          return extent_[dim] < dims_[dim].size;
        });
        if ((stuck >> index & 1) != 0 || open == goals[index].dims.end() ||
            length >= goals[index].enough || length * goals[index].weight >= shortest) {
          continue;
        }
        shortest = length * goals[index].weight;
        chosen_goal = index;
        chosen_dim = *open;
      }
      if (chosen_goal < 0) break;
      const int before = extent_[chosen_dim];
      if (resize(chosen_dim, longer_extent(chosen_dim, quarters)) && fits(*this)) continue;
      extent_[chosen_dim] = before;
      stuck |= 1U << chosen_goal;
    }
  }
}

BoxLoop Box::loop_along(int dim, const std::vector<int>& operands, int threads,
                        int item_steps) const {
  std::vector<int> nearest(dims_.size(), INT32_MAX);  // the least pitch of each dimension
  for (const int operand : operands) {
    const Staging staging = lay_out(operand);
    for (const int d : orders_[operand]) {
      if (extent_[d] > 1) nearest[d] = std::min(nearest[d], staging.pitch[d]);
    }
  }
  BoxLoop loop{.dim = dim};
  for (int d = 0; d < std::ssize(dims_); ++d) {
    if (extent_[d] > 1 || d == dim) loop.order.push_back(d);
  }
  std::ranges::stable_sort(loop.order, {}, [&](int d) { return std::pair(nearest[d], d != dim); });

  // With a pitch of whole vectors, rows start in only 8 of the 32 banks. Four lanes along a
  // contiguous dimension also reach the other three banks of each vector, which avoids bank
  // conflicts.
  constexpr int kBanksPerVector = 4;
  const int others = volume() / extent_[dim];
  const auto steps = [&](int lanes) {
    return ceil_div(others * lanes, threads) * (ceil_div(extent_[dim], lanes) + item_steps);
  };
  loop.lanes = nearest[dim] == 1 ? power_of_two_for(extent_[dim] / 12, kBanksPerVector) : 1;
  for (int lanes = 2 * loop.lanes; lanes <= std::min(threads, extent_[dim]); lanes *= 2) {
    if (steps(lanes) < steps(loop.lanes)) loop.lanes = lanes;
  }
  loop.items = others * loop.lanes;
  return loop;
}

int box_budget(int usual, int64_t bytes, int blocks_per_unit, const Limits& limits) {
  constexpr int64_t kLeastBytes = 4 << 10;
  const int64_t filling =
      std::max(bytes / (int64_t{blocks_per_unit} * limits.compute_units), kLeastBytes);
  return static_cast<int>(std::min<int64_t>({usual, filling, limits.shared_bytes}));
}

}  // namespace hipgrad::hip
