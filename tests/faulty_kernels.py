"""Fault injection for kernels. Run as a module, this is the self-test's child with a fault."""

import os

import pytest
import torch

from raysuite.models import kernels, self_test
from raysuite.models.kernels import Kernels
from raysuite.models.packed import attention, encoder
from raysuite.models.packed.attention import attend_with_flash
from raysuite.training.cuda_graphs import CAPTURERS
from tests.devices import capture_by_tracing

FAULT_VARIABLE = "RAYSUITE_TEST_KERNEL_FAULT"
CPU_FAST_KERNELS = Kernels(fused_qkv=True, flash_attention=True)


class _HalvedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


def attend_with_fault(queries, keys, values, packing, window, dropout_rate, is_compiled):
    """Compute attention with the fault that the environment variable `FAULT_VARIABLE` names."""
    fault = os.environ[FAULT_VARIABLE]
    if fault == "wrong output":
        queries = queries * 1.3
    elif fault == "wrong gradient":
        keys = _HalvedGradient.apply(keys)
    elif fault == "no first key":
        window = window._replace(has_global_first_token=False)
    elif fault == "other dropout mask" and dropout_rate:
        forward_output, backward_output = (
            attention.attend(queries, keys, values, packing, window, dropout_rate) for _ in range(2)
        )
        return forward_output.detach() + (backward_output - backward_output.detach())
    elif fault == "crash" and queries.is_cuda:  # a device-side assertion corrupts the CUDA context
        queries[torch.tensor([10**6], device=queries.device)].sum().item()
    elif fault == "crash":
        os.abort()
    elif fault == "host read":  # harmless, except in a graph capture
        queries.sum().item()
    if queries.is_cuda:
        return attend_with_flash(queries, keys, values, packing, window, dropout_rate, is_compiled)
    return attention.attend(queries, keys, values, packing, window, dropout_rate)


def inject_fault(patch, fault, cache_directory=None):
    """Inject `fault`, or "none", into flash attention in this process and the self-test's child."""
    patch.setenv(FAULT_VARIABLE, fault)
    if cache_directory:
        patch.setenv("XDG_CACHE_HOME", str(cache_directory))
    patch.setattr(self_test, "PROBE_MODULE", "tests.faulty_kernels")
    patch.setattr(encoder, "attend_with_flash", attend_with_fault)
    patch.setitem(CAPTURERS, "cpu", lambda: capture_by_tracing)
    for module in (kernels, attention):  # the CPU's own dropout reads its seed on the host
        patch.setattr(module, "apply_dropout", torch.nn.functional.dropout)


if __name__ == "__main__":
    from raysuite.training.kernel_probe import main

    with pytest.MonkeyPatch.context() as child_patch:
        inject_fault(child_patch, os.environ[FAULT_VARIABLE])
        main()
