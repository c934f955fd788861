// A short way from Python to an operator. torch.ops takes any argument, and costs about as much as
// a small ATen call does in all; this takes only plain ones.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

namespace hipgrad {

// A function of all the operator's arguments, by position. It calls the first overload that they
// fit, and returns None without a call if they fit none, or if anything could want to intercept it:
// a tensor subclass, a function mode or a function transform.
pybind11::cpp_function direct_call(const std::string& name);

}  // namespace hipgrad
