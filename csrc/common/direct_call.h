// A short way from Python to an operator. torch.ops accepts any argument, and that costs about as
// much as a whole small ATen call. This accepts only plain ones.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

namespace hipgrad {

// Returns a function of all the operator's arguments, by position, which calls the first overload
// that they fit. It returns None without a call if they fit none, or if a tensor subclass or a
// function mode could want to intercept the call.
pybind11::cpp_function direct_call(const std::string& name);

// The names of the operator's last arguments, which torch.ops accepts only by keyword.
std::vector<std::string> keyword_names(const std::string& name);

}  // namespace hipgrad
