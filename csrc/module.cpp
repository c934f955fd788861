// The Python module. Importing it registers the operators. This is the only host file that is
// compiled once for each target.
#include <pybind11/pybind11.h>

#include "common/direct_call.h"
#include "common/target.h"

c10::DispatchKey hipgrad::kernel_key() {
#ifdef HIPGRAD_EMULATED
  return c10::DispatchKey::CPU;
#else
  return c10::DispatchKey::CUDA;  // PyTorch's name for AMD cards too
#endif
}

PYBIND11_MODULE(HIPGRAD_MODULE, module) {
  module.def("direct_call", hipgrad::direct_call);
  module.attr("version") = HIPGRAD_VERSION;
  module.attr("target") = HIPGRAD_TARGET;
  module.attr("architectures") = HIPGRAD_ARCHITECTURES;
  module.attr("torch_version") = HIPGRAD_TORCH_VERSION;
}
