#include "common/device.h"

#include <c10/util/Exception.h>

#include "common/dry_run.h"
#include "common/target.h"
#include "hip/platform/tuning.h"

namespace hipgrad {
namespace {

std::vector<std::pair<const hip::TuningField*, double>> retuned;

const hip::Device& described(c10::Device device) {
  return pretended_device ? *pretended_device : target_device(device.index());
}

}  // namespace

bool has_code_for(c10::Device device) { return described(device).limits.has_value(); }

const hip::Limits& limits_of_card(c10::Device device) {
  if (const DryRun* run = DryRun::current(); run != nullptr && run->limits) return *run->limits;
  const auto& [architecture, limits] = described(device);
  if (limits) return *limits;
  const bool amd = architecture.starts_with("gfx");
  TORCH_CHECK(amd || std::stoi(architecture) >= 8, "hipgrad: ", device, " has compute capability ",
              architecture, ", and hipgrad needs 8.0 or newer");
  TORCH_CHECK(false, "hipgrad: this build has no code for ", device, ", whose architecture is ",
              architecture, ". It was built for ", target().architectures, ". Set ",
              amd ? "PYTORCH_ROCM_ARCH=" : "TORCH_CUDA_ARCH_LIST=", architecture,
              ", or leave it unset for a build that sees your cards. ", kRebuild);
}

hip::Limits limits_for(c10::Device device) {
  hip::Limits limits = limits_of_card(device);
  if (retuned.empty()) return limits;
  // Each of the cards' tables has a copy of its own, which outlives the call.
  thread_local std::map<const hip::Tuning*, hip::Tuning> copies;
  hip::Tuning& tuning = copies[limits.tuning] = *limits.tuning;
  for (const auto& [field, value] : retuned) field->set(tuning, value);
  limits.tuning = &tuning;
  return limits;
}

void retune(const std::map<std::string, double>& values) {
  decltype(retuned) checked;
  const auto fields = hip::tuning_fields();
  for (const auto& [name, value] : values) {
    const auto field = std::ranges::find(fields, name, &hip::TuningField::name);
    TORCH_CHECK_VALUE(field != fields.end(), "hipgrad: no tuning is named ", name);
    constexpr std::array kKinds{"an integer", "a power of two", "a number"};
    TORCH_CHECK_VALUE(field->allows(value), "hipgrad: ", name, " must be ",
                      kKinds[static_cast<size_t>(field->kind)], " from ", field->least, " to ",
                      field->most, ", but is ", value);
    checked.emplace_back(&*field, value);
  }
  retuned = std::move(checked);
}

}  // namespace hipgrad
