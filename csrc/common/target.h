// What differs between build targets.
#pragma once

#include <string_view>

namespace hipgrad {

struct Target {
  std::string_view name, architectures, version, torch_version;

  bool has_kernels() const { return name != "cpu"; }
  bool is_emulated() const { return name.starts_with("emulate"); }
};

const Target& target();

}  // namespace hipgrad
