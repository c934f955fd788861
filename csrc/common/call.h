// Calls one of our operators through the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace hipgrad {

template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Signature>();
}

}  // namespace hipgrad
