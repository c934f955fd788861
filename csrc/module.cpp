// The Python module. Importing it registers the operators.
#include <c10/util/Type.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "common/device.h"
#include "common/direct_call.h"
#include "common/dry_run.h"
#include "common/target.h"
#include "common/torch_internals.h"
#include "hip/platform/cards.h"
#include "hip/platform/tuning.h"
#include "routing/routing.h"

namespace hipgrad {
namespace {

namespace py = pybind11;

// Calls `function` as a dry run. Returns its result, its launches and its workspace in bytes.
py::tuple dry_run(const py::function& function, const std::optional<hip::Card>& card) {
  DryRun run;
  if (card) run.limits = hip::limits_of(*card);
  const auto restore = [outer = std::exchange(DryRun::current(), &run)](DryRun* /*run*/) {
    DryRun::current() = outer;
  };
  const std::unique_ptr<DryRun, decltype(restore)> guard(&run, restore);
  const py::object result = function();
  py::list launches;
  for (const auto& [symbol, grid, bound] : run.launches) {
    launches.append(py::make_tuple(c10::demangle(symbol), grid.blocks, grid.threads,
                                   grid.shared_bytes, grid.cluster, grid.lanes, bound));
  }
  return py::make_tuple(result, launches, run.workspace_bytes);
}

// For tests: reports every device as `card`, as if hipgrad were built for the architectures in
// `built`. A call without a card undoes this.
void pretend(const std::optional<hip::Card>& card, const std::string& built) {
  pretended_device = card ? std::optional(hip::device_by_name(*card, built)) : std::nullopt;
}

py::list tuning_fields() {
  py::list fields;
  for (const hip::TuningField& field : hip::tuning_fields()) {
    fields.append(py::make_tuple(field.name, static_cast<int>(field.kind), field.least, field.most,
                                 field.strategies));
  }
  return fields;
}

py::dict values_of(const hip::Tuning& tuning) {
  py::dict values;
  for (const hip::TuningField& field : hip::tuning_fields()) values[field.name] = field.get(tuning);
  return values;
}

constexpr hip::Tuning kDefaults;
constexpr std::array<std::pair<const char*, const hip::Tuning*>, 6> kTables{{
    {"defaults", &kDefaults},
    {"nvidia", &hip::kNvidiaTuning},
    {"a100", &hip::kA100Tuning},
    {"cdna", &hip::kCdnaTuning},
    {"large_lds", &hip::kLargeLdsTuning},
    {"rdna", &hip::kRdnaTuning},
}};

py::dict tuning_tables() {
  py::dict tables;
  for (const auto& [name, tuning] : kTables) tables[name] = values_of(*tuning);
  return tables;
}

const char* tuning_table(c10::Device device) {
  const hip::Tuning* own = limits_of_card(device).tuning;
  return std::ranges::find(kTables, own, &decltype(kTables)::value_type::second)->first;
}

void add_cards(py::module_& module) {
  py::class_<hip::Card>(module, "Card", py::module_local())
      .def(py::init<std::string, int, int, int, int>());
  py::class_<hip::Limits>(module, "Limits", py::module_local())
      .def_readonly("compute_units", &hip::Limits::compute_units)
      .def_readonly("shared_bytes", &hip::Limits::shared_bytes)
      .def_readonly("cluster_blocks", &hip::Limits::cluster_blocks)
      .def_readonly("has_matrix_cores", &hip::Limits::has_matrix_cores)
      .def_readonly("has_large_tiles", &hip::Limits::has_large_tiles)
      .def_readonly("sums_integers_exactly", &hip::Limits::sums_integers_exactly)
      .def_readonly("has_wgmma", &hip::Limits::has_wgmma)
      .def_readonly("has_tf32", &hip::Limits::has_tf32);
  module.def("limits_for", limits_for);
  module.def("pretend", pretend);
  module.def("tuning_fields", tuning_fields);
  module.def("tuning_tables", tuning_tables);
  module.def("tuning_table", tuning_table);
  module.def("tuning_values", [](c10::Device on) { return values_of(*limits_for(on).tuning); });
  module.def("retune", retune);
}

void configure_routing(std::set<std::string> functions,
                       const std::optional<routing::Autotuner>& autotuner, bool forced) {
  routing::configure({std::move(functions), autotuner.value_or(nullptr), forced});
}

}  // namespace
}  // namespace hipgrad

PYBIND11_MODULE(HIPGRAD_MODULE, module) {
  hipgrad::add_cards(module);
  module.def("direct_call", hipgrad::direct_call);
  module.def("keyword_names", hipgrad::keyword_names);
  module.def("forbid_reads", hipgrad::internals::forbid_reads);
  module.def("dry_run", hipgrad::dry_run);
  module.def("configure_routing", hipgrad::configure_routing);
  module.def("routing_counts", hipgrad::routing::counts);
  module.def("reset_routing_counts", hipgrad::routing::reset_counts);
  module.attr("version") = hipgrad::target().version;
  module.attr("target") = hipgrad::target().name;
  module.attr("architectures") = hipgrad::target().architectures;
  module.attr("torch_version") = hipgrad::target().torch_version;
}
