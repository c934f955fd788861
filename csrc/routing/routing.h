// The implementation of enable(), and the call counts for routing_report().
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
// The autotuner. It takes our version of a call, ATen's version and their device, and returns
// whether ours is faster. It returns nullopt if they cannot be timed at the moment.
using Autotuner = std::function<std::optional<bool>(const Work&, const Work&, c10::Device)>;

struct Settings {
  std::set<std::string> functions;  // Only the routes of these functions are active.
  Autotuner autotuner;              // If set, timings replace the plans' estimates of speed.
  bool forced = false;              // For tests: routes every supported call, however small.
};

// Applies the settings, and is safe to call while other threads run operators. A route is
// registered with the dispatcher when it is first enabled, and after that only a flag changes.
void configure(Settings settings);

// A function, one of its ATen operators, a routing decision, and the number of calls that got that
// decision.
using Count = std::tuple<std::string, std::string, int, int64_t>;
std::vector<Count> counts();
void reset_counts();

}  // namespace hipgrad::routing
