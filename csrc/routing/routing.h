// The switch behind enable(), and its counts.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

namespace hipgrad::routing {

using Work = std::function<void()>;
// From our side of a call, ATen's and their device, to whether ours is faster. It gives nothing if
// they cannot be timed now.
using Referee = std::function<std::optional<bool>(const Work&, const Work&, c10::Device)>;

struct Settings {
  std::set<std::string> functions;  // Only their routes are in force.
  Referee referee;                  // If set, it decides in place of the plans.
  bool forced = false;              // Routes whatever the kernels can do, however small. For tests.
};

// It is safe while other threads make calls. A route is registered with the dispatcher when it is
// first wanted, and after that only a flag changes.
void configure(Settings settings);

// How many calls of a function's operator had one Verdict.
using Count = std::tuple<std::string, std::string, int, int64_t>;
std::vector<Count> counts();
void reset_counts();

}  // namespace hipgrad::routing
