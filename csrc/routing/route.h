// A route redirects calls of one ATen operator to hipgrad while enable() is in force. Each operator
// family lists its routes in its routes.cpp.
//
// A route is registered below autograd wherever ATen's derivative can be kept, so that forward
// mode, transforms, checkpointing and compiled graphs need no special case. A route that has its
// own backward is also registered at the autograd key. There it must save the same tensors as ATen,
// in the same order. The reason is that a checkpoint may recompute a forward after routing was
// switched on or off, and then passes the newly saved tensors to the original forward's backward.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <initializer_list>

#include "common/device.h"
#include "hip/common/routing.h"

namespace hipgrad::routing {

using Arguments = c10::ArrayRef<c10::IValue>;

// The decision for one call: it is routed, or it is declined for one of these reasons. Only kRouted
// and kSlower may be overruled, by the autotuner or by a test that forces routing.
enum class Decision : uint8_t {
  kRouted,
  kSlower,
  kTimedSlower,
  kSmall,
  kUnsupported,
  kNotPlain,
  kSavedTensorHooks,
  kNoCode,
  kRequired,  // ATen may be wrong here, so the call is routed without timing it.
  kCount
};

struct Route {
  const char* op;
  const char* function;  // the route's name in the report and in Settings::functions
  // The predicate that decides whether a call is routed. It sees only plain tensors. It returns
  // kUnsupported for a call that ATen would reject, so that the user gets torch's own error.
  Decision (*predicate)(Arguments);
  at::Tensor (*below_autograd)(Arguments);
  at::Tensor (*at_autograd)(Arguments) = nullptr;
};

// A static instance of this struct registers its routes when the library is loaded.
struct Routes {
  Routes(std::initializer_list<Route> routes);
};

bool is_forced();

// Returns the GPU that a call runs on. Some of the call's tensors may be on the CPU.
c10::Device device_of(Arguments args);

// Whether a call that moves this many bytes is launch-bound. Predicates test this first, because
// most calls of a launch-bound model are declined here, and then pay for no other test.
inline bool is_small(int64_t bytes, Arguments args) {
  return bytes < hip::least_routed_bytes(limits_for(device_of(args))) && !is_forced();
}

inline int64_t bytes_of(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

inline Decision supported_if(bool supported) {
  return supported ? Decision::kRouted : Decision::kUnsupported;
}

inline Decision routed_if(bool faster) { return faster ? Decision::kRouted : Decision::kSlower; }

// Whether the first `count` arguments have the same device and the same dtype, which must be
// float16, bfloat16, float32 or float64.
bool are_alike(Arguments args, size_t count);

// Whether ATen accepts this alpha or beta for tensors of the float type `dtype`. The factor must be
// real, and within the range of the type that their arithmetic is done in.
bool fits(const c10::IValue& factor, at::ScalarType dtype);

}  // namespace hipgrad::routing
