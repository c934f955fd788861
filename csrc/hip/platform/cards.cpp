#include "hip/platform/cards.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "hip/platform/tuning.h"

namespace hipgrad::hip {
namespace {

using Names = std::vector<std::string_view>;

Names split(std::string_view text, char separator) {
  Names parts;
  for (size_t start = 0; start <= text.size(); start += parts.back().size() + 1)
    parts.push_back(text.substr(start, text.find(separator, start) - start));
  return parts;
}

bool contains(const Names& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

// LLVM's generic targets, whose code runs on each architecture of a family.
constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kGenericTargets{{
    {"gfx9-generic", "gfx900 gfx902 gfx904 gfx906 gfx909 gfx90c"},
    {"gfx9-4-generic", "gfx942 gfx950"},
    {"gfx10-1-generic", "gfx1010 gfx1011 gfx1012 gfx1013"},
    {"gfx10-3-generic", "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036"},
    {"gfx11-generic", "gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153"},
    {"gfx12-generic", "gfx1200 gfx1201"},
}};

// An architecture's generic target, or the architecture itself if it has none.
std::string_view family_of(std::string_view architecture) {
  for (const auto& [target, members] : kGenericTargets) {
    if (contains(split(members, ' '), architecture)) return target;
  }
  return architecture;
}

// Code that was built with a target feature on or off, such as "xnack+", runs only on a card with
// the same setting.
bool runs_on(const Names& code, const Names& card) {
  return (code[0] == card[0] || code[0] == family_of(card[0])) &&
         std::all_of(code.begin() + 1, code.end(), [&](auto each) { return contains(card, each); });
}

Limits amd_limits(const Card& card) {
  // A launch of 2^32 threads or more leaves outputs unwritten and reports no error. So `max_blocks`
  // keeps even the largest blocks below that count.
  constexpr int64_t kLargestBlock = 1024;
  const std::string_view name = split(card.architecture, ':')[0], family = family_of(name);
  // On RDNA, the runtime counts work-group processors, which hold two compute units each.
  const bool rdna = name.starts_with("gfx1");
  const Tuning& cdna = card.shared_bytes > 64 << 10 ? kLargeLdsTuning : kCdnaTuning;
  return {.tuning = rdna ? &kRdnaTuning : &cdna,
          .wave_size = rdna ? 32 : 64,
          .compute_units = card.multiprocessors * (rdna ? 2 : 1),
          .shared_bytes = card.shared_bytes,
          .chiplets = card.chiplets,
          .max_blocks = std::numeric_limits<uint32_t>::max() / kLargestBlock,
          // amd_tile.h has matrix instructions for these architectures.
          .has_matrix_cores = contains(
              {"gfx908", "gfx90a", "gfx9-4-generic", "gfx11-generic", "gfx12-generic"}, family),
          .has_tf32 = family == "gfx9-4-generic",
          .matrix_sum_loss =
              contains({"gfx908", "gfx90a", "gfx942"}, name) ? kCdnaSumLoss : kAmpereSumLoss,
          .sums_integers_exactly = !rdna};
}

Limits nvidia_limits(const Card& card) {
  // Code from Hopper on has clusters and programmatic dependent launch.
  const bool hopper = std::stoi(card.architecture) >= 9;
  // Consumer cards run the code for 8.0 too, but have less shared memory.
  const bool a100 = card.architecture == "8.0" && card.shared_bytes == 163 << 10;
  return {.tuning = a100 ? &kA100Tuning : &kNvidiaTuning,
          .wave_size = 32,
          .compute_units = card.multiprocessors,
          .shared_bytes = card.shared_bytes,
          .reserved_shared_bytes = 1 << 10,
          .cluster_blocks = hopper ? std::max(std::min(card.cluster_blocks, kMaxCluster), 1) : 1,
          .max_blocks = std::numeric_limits<int32_t>::max(),
          .copies_async = true,
          .has_large_tiles = hopper,
          // Hopper's PTX has no WGMMA, since later cards lack it.
          .has_wgmma = card.architecture == "9.0",
          .matrix_sum_loss = hopper ? kHopperSumLoss : kAmpereSumLoss,
          .overlaps_launches = hopper};
}

}  // namespace

Limits limits_of(const Card& card) {
  return card.architecture.starts_with("gfx") ? amd_limits(card) : nvidia_limits(card);
}

Device device_by_name(const Card& card, std::string_view built) {
  const Names name = split(card.architecture, ':');
  const bool has_code = std::ranges::any_of(
      split(built, ' '), [&](std::string_view code) { return runs_on(split(code, ':'), name); });
  return {std::string(name[0]), has_code ? std::optional(limits_of(card)) : std::nullopt};
}

}  // namespace hipgrad::hip
