"""`OneDnnLinear` against torch's linear layer. oneDNN runs on any x86 CPU, however fast."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from raysuite.models.onednn_linear import install_onednn_linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def models():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(256, 384), nn.Tanh(), nn.Linear(384, 256, bias=False))
    install_onednn_linear(model := deepcopy(reference))
    return model, reference


def uses_onednn(model, values):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(values)
    return any("_linear_pointwise" in event.name for event in profile.events())


@pytest.mark.parametrize("shape", [(201, 256), (3, 64, 256)])
def test_output_and_two_orders_of_gradients_match_torch(models, shape):
    values, results = torch.randn(shape, requires_grad=True), []
    for model in models:
        output = model(values)
        (saliency,) = torch.autograd.grad(output.square().sum(), values, create_graph=True)
        loss = output.sum() / 100 + saliency.square().mean()
        results.append([output, saliency, *torch.autograd.grad(loss, list(model.parameters()))])
    assert uses_onednn(models[0], values)
    torch.testing.assert_close(*results)


def test_installation_keeps_state_dict(models):
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_few_rows_and_other_precisions_use_torch(models):
    model, _ = models
    assert not uses_onednn(model, torch.randn(8, 256))
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.randn(201, 256)).dtype == torch.bfloat16
    assert not uses_onednn(model.double(), torch.randn(201, 256).double())
