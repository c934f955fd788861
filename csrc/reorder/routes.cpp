// The route of copy_, which contiguous(), clone() and to() all end up calling.
#include "common/checks.h"
#include "common/layout.h"
#include "common/overlap.h"
#include "reorder/gpu.h"
#include "routing/route.h"

namespace hipgrad::reorder {
namespace {

using at::Tensor;
using routing::Arguments;
using routing::Decision;

Tensor source_of(Arguments args) {
  const Tensor &target = args[0].toTensor(), &source = args[1].toTensor();
  return source.sizes() == target.sizes() ? source : source.expand(target.sizes());
}

// (self, src, non_blocking)
Decision decide(Arguments args) {
  const Tensor &target = args[0].toTensor(), &source = args[1].toTensor();
  if (target.device() != source.device()) return Decision::kUnsupported;
  if (routing::is_small(target.numel() * (target.element_size() + source.element_size()), args))
    return Decision::kSmall;
  // Copies of bool are declined, because ATen turns every nonzero byte into 1 and our kernels do
  // not.
  const bool converts = is_float(target.scalar_type()) && is_float(source.scalar_type());
  if (!(converts || (target.dtype() == source.dtype() && target.dtype() != at::kBool)) ||
      target.numel() == 0 || !expands_to(source.sym_sizes(), target.sym_sizes()) ||
      target.is_alias_of(source) || overlaps_itself(target)) {
    return Decision::kUnsupported;
  }
  return routing::routed_if(hip::reorder::beats_plain_copy(describe(target, source_of(args))));
}

Tensor copy(Arguments args) {
  copy_on_gpu(args[0].toTensor(), source_of(args));
  return args[0].toTensor();
}

const routing::Routes kRoutes{{"aten::copy_", "copy_", decide, copy}};

}  // namespace
}  // namespace hipgrad::reorder
