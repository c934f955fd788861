// The only host file that is compiled once for each target.
#include "common/target.h"

const hipgrad::Target& hipgrad::target() {
  static constexpr Target kTarget{HIPGRAD_TARGET, HIPGRAD_ARCHITECTURES, HIPGRAD_VERSION,
                                  HIPGRAD_TORCH_VERSION};
  return kTarget;
}
