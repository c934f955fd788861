// Puts the routes in front of ATen's kernels, decides each call, and counts the verdicts.
#include "routing/routing.h"

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <deque>
#include <map>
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
  std::array<std::atomic<int64_t>, static_cast<size_t>(Verdict::kCount)> counts{};
  std::mutex mutex;  // for `timed`
  std::map<Signature, bool> timed;
};

struct State {
  std::deque<Entry> entries;
  Settings settings;
  std::optional<torch::Library> library;
};

// It is never destroyed at exit, when the dispatcher and Python may be gone.
State& state() {
  static State& all = *new State;
  return all;
}

// Set while this thread times ATen's side, whose inner calls must not be routed either.
thread_local bool timing_aten = false;

// What a call's speed depends on. Factors such as alpha are left out, since they may change each
// step.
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

// Both sides only write their result, so running them again changes nothing.
Verdict measured(Entry& entry, const internals::Intercepted& call, Verdict planned) {
  const auto verdict = [](bool faster) {
    return faster ? Verdict::kRouted : Verdict::kTimedSlower;
  };
  Signature signature = signature_of(call);
  {
    const std::scoped_lock lock(entry.mutex);
    if (const auto known = entry.timed.find(signature); known != entry.timed.end())
      return verdict(known->second);
  }
  if (DryRun::current() != nullptr) return planned;
  const at::NoGradGuard no_grad;
  const auto ours = [&] { entry.route.below_autograd(call.arguments); };
  const auto atens = [&] {
    timing_aten = true;
    const auto restore = c10::make_scope_exit([] { timing_aten = false; });
    call.run_original();
  };
  const Tensor& first = call.arguments[0].toTensor();
  const Tensor& placed =
      first.is_cpu() && call.arguments[1].isTensor() ? call.arguments[1].toTensor() : first;
  const std::optional<bool> faster = state().settings.referee(ours, atens, placed.device());
  if (!faster) return planned;
  const std::scoped_lock lock(entry.mutex);
  return verdict(entry.timed.emplace(std::move(signature), *faster).first->second);
}

Verdict decide(Entry& entry, const internals::Intercepted& call) {
  if (!call.plain) return Verdict::kNotPlain;
  const Verdict planned = entry.route.judge(call.arguments);
  if (planned > Verdict::kSlower) return planned;
  const Settings& settings = state().settings;
  if (settings.forced) return Verdict::kRouted;
  // A route that sits only at autograd gains in its backward, which cannot be timed here.
  return settings.referee && entry.route.below_autograd != nullptr ? measured(entry, call, planned)
                                                                   : planned;
}

void install(Entry& entry, c10::DispatchKey key, Tensor (*run)(Arguments), bool is_last) {
  if (run == nullptr) return;
  const auto handle = [&entry, run, is_last](const internals::Intercepted& call) {
    if (timing_aten) return Tensor();
    const Verdict verdict = decide(entry, call);
    // A call that is declined at autograd comes back below it, and is counted there.
    if (verdict == Verdict::kRouted || is_last)
      entry.counts[static_cast<size_t>(verdict)].fetch_add(1, std::memory_order_relaxed);
    return verdict == Verdict::kRouted ? run(call.arguments) : Tensor();
  };
  internals::override_kernel(*state().library, entry.route.op, key, handle);
}

}  // namespace

Routes::Routes(std::initializer_list<Route> routes) {
  for (const Route& route : routes) state().entries.emplace_back(route);
}

bool is_forced() { return state().settings.forced; }

bool are_alike(Arguments args, size_t count) {
  const Tensor& first = args[0].toTensor();
  return is_float(first.scalar_type()) &&
         std::ranges::all_of(args.slice(1, count - 1), [&](const c10::IValue& other) {
           return other.toTensor().dtype() == first.dtype() &&
                  other.toTensor().device() == first.device();
         });
}

void configure(Settings settings) {
  State& all = state();
  all.library.reset();
  all.settings = std::move(settings);
  all.library.emplace(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  const c10::DispatchKey backend = kernel_key();
  const c10::DispatchKey autograd =
      c10::getAutogradKeyFromBackend(c10::toBackendComponent(backend));
  for (Entry& entry : all.entries) {
    if (!all.settings.functions.contains(entry.route.function)) continue;
    install(entry, autograd, entry.route.at_autograd, entry.route.below_autograd == nullptr);
    install(entry, backend, entry.route.below_autograd, /*is_last=*/true);
  }
}

std::vector<Count> counts() {
  std::vector<Count> found;
  for (const Entry& entry : state().entries) {
    for (size_t verdict = 0; verdict < entry.counts.size(); ++verdict) {
      if (const int64_t calls = entry.counts[verdict]; calls > 0)
        found.emplace_back(entry.route.function, entry.route.op, verdict, calls);
    }
  }
  return found;
}

void reset_counts() {
  for (Entry& entry : state().entries) std::ranges::fill(entry.counts, 0);
}

}  // namespace hipgrad::routing
