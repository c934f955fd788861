"""Fast, exact GPU kernels with gradients for PyTorch."""

from hipgrad._defer import defer_logits
from hipgrad._distance import cdist, pdist
from hipgrad._elementwise import add, div, mul, sub
from hipgrad._explain import explain
from hipgrad._extension import build_info
from hipgrad._gemm import baddbmm, bmm, matmul
from hipgrad._kernel_sums import kernel_logsumexp, kernel_matmul
from hipgrad._linear_loss import linear_cross_entropy
from hipgrad._loss import cross_entropy
from hipgrad._neighbours import knn
from hipgrad._reorder import from_blocked, reorder, to_blocked
from hipgrad._report import routing_report
from hipgrad._routing import disable, enable, is_enabled
from hipgrad._softmax import log_softmax, masked_softmax, softmax, softmax_backward

__version__ = build_info()["version"]
__all__ = [
    "add",
    "baddbmm",
    "bmm",
    "build_info",
    "cdist",
    "cross_entropy",
    "defer_logits",
    "disable",
    "div",
    "enable",
    "explain",
    "from_blocked",
    "is_enabled",
    "kernel_logsumexp",
    "kernel_matmul",
    "knn",
    "linear_cross_entropy",
    "log_softmax",
    "masked_softmax",
    "matmul",
    "mul",
    "pdist",
    "reorder",
    "routing_report",
    "softmax",
    "softmax_backward",
    "sub",
    "to_blocked",
]
