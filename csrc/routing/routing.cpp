// Puts the routes in front of ATen's kernels, decides whether to route each call, and counts the
// decisions.
#include "routing/routing.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/overflows.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "common/checks.h"
#include "common/dispatch.h"
#include "common/dry_run.h"
#include "common/torch_internals.h"
#include "routing/route.h"

namespace hipgrad::routing {
namespace {

using at::Tensor;
using Signature = std::vector<int64_t>;

struct Entry {
  Route route;
  bool installed = false;
  std::atomic<bool> active = false;
  std::array<std::atomic<int64_t>, static_cast<size_t>(Decision::kCount)> counts{};
  std::mutex mutex;  // guards `timed`
  std::map<Signature, bool> timed;
};

struct State {
  std::deque<Entry> entries;
  std::atomic<bool> forced = false, benchmarks = false;
  std::mutex mutex;  // guards the autotuner below, and the installation of routes
  std::shared_ptr<const Autotuner> autotuner;
};

// The state is never destroyed, because the dispatcher and Python may already be gone at exit.
State& state() {
  static State& all = *new State;
  return all;
}

// Set while this thread times ATen's kernel, so that the operators which that kernel calls are not
// routed.
thread_local bool timing_aten = false;

// Returns the key of the autotuner's cache, which holds everything that a call's speed depends on.
// Scalar factors such as alpha are left out, since they may change at every training step.
Signature signature_of(const internals::Intercepted& call) {
  constexpr uintptr_t kAlignment = 16;
  Signature found;
  for (size_t index = 0; index < call.arguments.size(); ++index) {
    const c10::IValue& value = call.arguments[index];
    if (value.isTensor()) {
      const Tensor& x = value.toTensor();
      const auto skew = reinterpret_cast<uintptr_t>(x.const_data_ptr()) % kAlignment;
      found.insert(found.end(), {static_cast<int64_t>(x.scalar_type()), x.device().index(),
                                 static_cast<int64_t>(skew), x.dim()});
      found.insert(found.end(), x.sizes().begin(), x.sizes().end());
      found.insert(found.end(), x.strides().begin(), x.strides().end());
    } else if (value.isIntList()) {
      std::ranges::copy(value.toIntVector(), std::back_inserter(found));
    } else if (call.schema.arguments()[index].type()->kind() != c10::TypeKind::NumberType) {
      found.push_back(static_cast<int64_t>(c10::IValue::hash(value)));
    }
  }
  return found;
}

// Decides by timing our kernel against ATen's, once for each signature. Both kernels only write
// their result, so running them repeatedly is harmless.
Decision measured(Entry& entry, const internals::Intercepted& call, Decision planned) {
  const auto decision = [](bool faster) {
    return faster ? Decision::kRouted : Decision::kTimedSlower;
  };
  Signature signature = signature_of(call);
  {
    const std::scoped_lock lock(entry.mutex);
    if (const auto known = entry.timed.find(signature); known != entry.timed.end())
      return decision(known->second);
  }
  const auto autotuner = [] {
    const std::scoped_lock lock(state().mutex);
    return state().autotuner;
  }();
  if (!*autotuner || DryRun::current() != nullptr) return planned;
  const at::NoGradGuard no_grad;
  const auto ours = [&] { entry.route.below_autograd(call.arguments); };
  const auto atens = [&] {
    timing_aten = true;
    const auto restore = c10::make_scope_exit([] { timing_aten = false; });
    call.run_original();
  };
  const std::optional<bool> faster = (*autotuner)(ours, atens, device_of(call.arguments));
  if (!faster) return planned;
  const std::scoped_lock lock(entry.mutex);
  return decision(entry.timed.emplace(std::move(signature), *faster).first->second);
}

Decision decide(Entry& entry, const internals::Intercepted& call) {
  if (!call.plain) return Decision::kNotPlain;
  if (!has_code_for(device_of(call.arguments))) return Decision::kNoCode;
  const Decision planned = entry.route.predicate(call.arguments);
  if (planned == Decision::kRequired) return Decision::kRouted;
  if (planned > Decision::kSlower) return planned;
  if (is_forced()) return Decision::kRouted;
  // A route that is registered only at the autograd key gains its time in the backward, which
  // cannot be timed here.
  return state().benchmarks && entry.route.below_autograd != nullptr
             ? measured(entry, call, planned)
             : planned;
}

// A route's predicate checks only shapes and types. This check raises for a tensor whose storage
// was freed, where ATen would read the freed memory.
void check_tensors(const Route& route, const internals::Intercepted& call) {
  for (size_t index = 0; index < call.arguments.size(); ++index) {
    if (const c10::IValue& value = call.arguments[index]; value.isTensor())
      Checks(route.function).strided({call.schema.arguments()[index].name(), value.toTensor()});
  }
}

void install(Entry& entry, c10::DispatchKey key, Tensor (*run)(Arguments), bool is_last) {
  if (run == nullptr) return;
  const auto handle = [&entry, key, run, is_last](const internals::Intercepted& call) {
    if (timing_aten) return Tensor();
    const Decision decision = decide(entry, call);
    // A call that is declined at the autograd key reaches the route again below autograd, and is
    // counted there.
    if (decision == Decision::kRouted || is_last)
      entry.counts[static_cast<size_t>(decision)].fetch_add(1, std::memory_order_relaxed);
    if (decision != Decision::kRouted) return Tensor();
    check_tensors(entry.route, call);
    Tensor result = run(call.arguments);
    // A dry run has only recorded the launches, and torch's own call must still give its result.
    return DryRun::current() != nullptr && key == kernel_key() ? Tensor() : result;
  };
  internals::override_kernel(entry.route.op, key, entry.active, handle);
}

}  // namespace

Routes::Routes(std::initializer_list<Route> routes) {
  for (const Route& route : routes) state().entries.emplace_back(route);
}

bool is_forced() { return state().forced; }

c10::Device device_of(Arguments args) {
  for (const c10::IValue& value : args) {
    if (value.isTensor() && value.toTensor().is_cuda()) return value.toTensor().device();
  }
  return at::kCPU;  // in the emulator
}

bool are_alike(Arguments args, size_t count) {
  const Tensor& first = args[0].toTensor();
  return is_float(first.scalar_type()) &&
         std::ranges::all_of(args.slice(1, count - 1), [&](const c10::IValue& other) {
           return other.toTensor().dtype() == first.dtype() &&
                  other.toTensor().device() == first.device();
         });
}

bool fits(const c10::IValue& factor, at::ScalarType dtype) {
  if (factor.isInt()) return true;
  return factor.isDouble() && (dtype == at::kDouble || !c10::overflows<float>(factor.toDouble()));
}

void configure(Settings settings) {
  State& all = state();
  const bool benchmarks = settings.autotuner != nullptr;
  // Destroying an autotuner takes Python's GIL. This variable is declared before the lock so that
  // the old autotuner is destroyed after the mutex is released.
  auto autotuner = std::make_shared<const Autotuner>(std::move(settings.autotuner));
  const std::scoped_lock lock(all.mutex);
  std::swap(all.autotuner, autotuner);
  all.benchmarks = benchmarks;
  all.forced = settings.forced;
  const c10::DispatchKey backend = kernel_key();
  const c10::DispatchKey autograd =
      c10::getAutogradKeyFromBackend(c10::toBackendComponent(backend));
  for (Entry& entry : all.entries) {
    const bool wanted = settings.functions.contains(entry.route.function);
    if (wanted && !std::exchange(entry.installed, true)) {
      // The override at the autograd key is installed last, because it reads the operator's list of
      // kernels, which installing the other override changes.
      install(entry, backend, entry.route.below_autograd, /*is_last=*/true);
      install(entry, autograd, entry.route.at_autograd, entry.route.below_autograd == nullptr);
    }
    entry.active = wanted;
  }
}

std::vector<Count> counts() {
  std::vector<Count> found;
  for (const Entry& entry : state().entries) {
    for (size_t decision = 0; decision < entry.counts.size(); ++decision) {
      if (const int64_t calls = entry.counts[decision]; calls > 0)
        found.emplace_back(entry.route.function, entry.route.op, decision, calls);
    }
  }
  return found;
}

void reset_counts() {
  for (Entry& entry : state().entries) std::ranges::fill(entry.counts, 0);
}

}  // namespace hipgrad::routing
