// A dry run: calls plan their work and record their launches, but run nothing. explain() and the
// tests of the plans are built on it.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "hip/platform/runtime.h"

namespace hipgrad {

struct DryRun {
  std::optional<hip::Limits> limits;  // of the card to plan for, in place of the real one
  std::vector<hip::LaunchRecord> launches;
  int64_t workspace_bytes = 0;  // the most that one plan asked for

  // This thread's dry run, or null.
  static DryRun*& current() {
    thread_local DryRun* run = nullptr;
    return run;
  }

  // For work that goes to a library. In a dry run, it records that library and returns true.
  static bool skips(std::string_view library) {
    if (current() != nullptr) current()->launches.push_back({library, {}, 0});
    return current() != nullptr;
  }
};

}  // namespace hipgrad
