"""Dense layers on the faster of PyTorch's two CPU libraries.

PyTorch gives float32 matrix products to MKL, which leaves AVX-512 unused on AMD's processors. There oneDNN, which
PyTorch uses for convolutions, takes half the time from Zen 5 on, and a little less on Zen 4, with its narrower vector
units. The choice depends on the processor and the shapes alone, never on a timing, so runs repeat.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this, oneDNN's longer call costs more than it saves. Zen 5 is known by an instruction that Zen 4 lacks.
_LEAST_PRODUCTS = 2**20 if torch.cpu.get_capabilities().get("avx512_vp2intersect") else 2**23


@functools.cache
def prefers_onednn() -> bool:
    """Whether this processor is one on which oneDNN is the faster."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and bool(cpu.get("avx512_f")) and "AMD" in str(cpu.get("cpu_name"))


def may_call_onednn() -> bool:
    """False while a compiler or an exporter is tracing, since they need PyTorch's ordinary operations."""
    return not torch.compiler.is_compiling() and torch._C._get_mkldnn_enabled() and not torch.jit.is_tracing()


def suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Whether the product of `inputs` [B, I] and `weight` [O, I] is faster in oneDNN."""
    if not may_call_onednn() or inputs.ndim != 2:
        return False
    large = inputs.shape[0] * weight.numel() >= _LEAST_PRODUCTS
    return large and prefers_onednn() and inputs.is_cpu and inputs.dtype == torch.float32


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """A dense layer in oneDNN: inputs [B, I] and weight [O, I] -> [B, O], without a gradient."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, activation, [], "")


class _OneDNNLinear(torch.autograd.Function):
    """`onednn_linear` with a gradient, which can be differentiated in turn. Its activation is "none" or "relu"."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        outputs = onednn_linear(inputs, weight, bias, activation)
        context.save_for_backward(inputs, weight, outputs if activation == "relu" else None)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, rectified = context.saved_tensors
        gradient = gradients[0]
        if rectified is not None:
            gradient = torch.ops.aten.threshold_backward.default(gradient, rectified, 0)
        for_inputs, for_weight, for_bias, _ = context.needs_input_grad
        of_inputs = _in_onednn(gradient, weight.t()) if for_inputs else None
        of_weight = _in_onednn(gradient.t(), inputs.t()) if for_weight else None
        of_bias = gradient.sum(0) if for_bias else None
        return of_inputs, of_weight, of_bias, None


def _in_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    if torch.is_grad_enabled():
        return _OneDNNLinear.apply(inputs, weight, bias, activation)
    return onednn_linear(inputs, weight, bias, activation)


def _runs_in_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Autocast makes its products in bfloat16, and knows only PyTorch's ordinary layer."""
    return suits_onednn(inputs, weight) and not torch.is_autocast_enabled("cpu")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A dense layer in the faster library: [B, I] -> [B, O]."""
    if _runs_in_onednn(inputs, weight):
        return _in_onednn(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def bulk_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`linear` for thousands of rows. There MKL is faster if it need not add its product to the bias."""
    if _runs_in_onednn(inputs, weight):
        return _in_onednn(inputs, weight, bias)
    if inputs.is_cpu and inputs.dtype == torch.float32:
        return F.linear(inputs, weight).add_(bias)
    return F.linear(inputs, weight, bias)


def rectified_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A dense layer and its ReLU: [B, I] -> [B, O]."""
    if _runs_in_onednn(inputs, weight):
        return _in_onednn(inputs, weight, bias, "relu")
    return F.linear(inputs, weight, bias).relu_()
