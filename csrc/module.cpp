// The Python module. Importing it registers the operators.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "common/direct_call.h"
#include "common/dry_run.h"
#include "common/target.h"
#include "routing/routing.h"

namespace hipgrad {
namespace {

namespace py = pybind11;

// `card` holds the fields of Limits that differ between cards.
hip::Limits limits_from(const py::dict& card) {
  return {.architecture = static_cast<hip::Architecture>(card["architecture"].cast<int>()),
          .wave_size = card["wave_size"].cast<int>(),
          .compute_units = card["compute_units"].cast<int>(),
          .shared_bytes = card["shared_bytes"].cast<int>(),
          .cluster_blocks = card["cluster_blocks"].cast<int>(),
          .max_blocks = card["max_blocks"].cast<int64_t>()};
}

// Calls `function` as a dry run. Returns its result, its launches and its workspace in bytes.
py::tuple dry_run(const py::function& function, const std::optional<py::dict>& card) {
  DryRun run;
  if (card) run.limits = limits_from(*card);
  const auto restore = [outer = std::exchange(DryRun::current(), &run)](DryRun* /*run*/) {
    DryRun::current() = outer;
  };
  const std::unique_ptr<DryRun, decltype(restore)> guard(&run, restore);
  const py::object result = function();
  py::list launches;
  for (const auto& [signature, grid, bound] : run.launches) {
    launches.append(py::make_tuple(signature, grid.blocks, grid.threads, grid.shared_bytes,
                                   grid.cluster, bound));
  }
  return py::make_tuple(result, launches, run.workspace_bytes);
}

void configure_routing(std::set<std::string> functions, std::optional<routing::Referee> referee,
                       bool forced) {
  routing::configure({std::move(functions), referee.value_or(nullptr), forced});
}

}  // namespace
}  // namespace hipgrad

PYBIND11_MODULE(HIPGRAD_MODULE, module) {
  module.def("direct_call", hipgrad::direct_call);
  module.def("keyword_names", hipgrad::keyword_names);
  module.def("dry_run", hipgrad::dry_run);
  module.def("configure_routing", hipgrad::configure_routing);
  module.def("routing_counts", hipgrad::routing::counts);
  module.def("reset_routing_counts", hipgrad::routing::reset_counts);
  module.attr("version") = hipgrad::target().version;
  module.attr("target") = hipgrad::target().name;
  module.attr("architectures") = hipgrad::target().architectures;
  module.attr("torch_version") = hipgrad::target().torch_version;
}
