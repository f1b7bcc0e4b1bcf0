"""Every CUDA forward path on fake CUDA tensors, which check schemas, shapes and devices."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from raysuite.config.schema import Settings
from raysuite.data.schema import TokenizedDocument
from raysuite.explanations.attribution import TokenLogitCache
from raysuite.models.heads import HEADS
from raysuite.models.huggingface_classifier import load_huggingface_classifier
from raysuite.models.kernels import Kernels
from raysuite.training.objective import LossSpec, Objective, build_micro_batch
from raysuite.training.rows import TokenizedRows
from tests.aspect_reviews import generate_aspect_records, to_example_table
from tests.external_models import save_external_classifier
from tests.tiny_models import (
    FAMILIES,
    create_tiny_settings,
    create_untrained_classifier,
    save_tiny_encoder,
)

CUDA = torch.device("cuda:0")
DOCUMENTS = [
    TokenizedDocument(np.arange(4, 4 + length), np.arange(length)) for length in (60, 23, 1)
]
KERNELS = {
    "padded": Kernels(packed=False, autocast=torch.bfloat16),
    "masked": Kernels(fused_qkv=True),
    "flash": Kernels(fused_qkv=True, flash_attention=True, autocast=torch.bfloat16),
}


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.flash_dtypes, self.host_read_count = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._flash_attention_forward.default:
            self.flash_dtypes.append({tensor.dtype for tensor in args[:3]})
        if operator is torch.ops.aten._local_scalar_dense.default and args[0].is_cuda:
            self.host_read_count += 1
            return 2  # a fake tensor has no value
        return operator(*args, **kwargs or {})


@contextmanager
def move_to_fake_cuda(module, dtype=torch.float32):
    with pytest.MonkeyPatch.context() as patch, FakeTensorMode(allow_non_fake_inputs=True):
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)  # it has no fake kernel
        # Without these, autocast disables itself on a machine that has no GPU.
        patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
        for submodule in module.modules():
            for name, weight in submodule.named_parameters(recurse=False):
                fake_weight = torch.empty(weight.shape, dtype=dtype, device=CUDA)
                submodule._parameters[name] = torch.nn.Parameter(fake_weight, requires_grad=False)
            for name, buffer in submodule.named_buffers(recurse=False):
                submodule._buffers[name] = torch.empty(
                    buffer.shape, dtype=buffer.dtype, device=CUDA
                )
        with torch.no_grad(), OperatorLog() as log:
            yield log


# Electra has no packed path, and transformers' Longformer has shapes that depend on values.
ENCODER_CASES = [
    (family, path)
    for family in FAMILIES
    for path in (["padded"] if family == "electra" else KERNELS)
    if (family, path) != ("longformer", "padded")
]


@pytest.mark.parametrize(("family", "path"), ENCODER_CASES)
def test_encoder_forward_runs_on_fake_cuda(tmp_path, family, path):
    classifier, _ = create_untrained_classifier(
        save_tiny_encoder(tmp_path, family), "aan", encoder_dropout=0.1
    )
    classifier.train().kernels = KERNELS[path]
    with move_to_fake_cuda(classifier) as log:
        output = classifier(classifier.collate(DOCUMENTS, CUDA))
    assert (output.logits.device, output.logits.shape) == (CUDA, (3, 3))
    assert log.flash_dtypes == ([{torch.bfloat16}] * 2 if path == "flash" else [])


@pytest.mark.parametrize("head", HEADS)
def test_objective_forward_runs_on_fixed_shape(encoder, head):
    classifier, tokenizer = create_untrained_classifier(encoder, head)
    classifier.kernels = KERNELS["flash"]
    documents = [
        document.tokens for document in tokenizer(to_example_table(generate_aspect_records(3)))
    ]
    indices = np.arange(len(documents))
    rows = TokenizedRows(indices, indices % 3, documents, [indices[:0]] * len(documents))
    objective = Objective(classifier, Settings()).train()
    with move_to_fake_cuda(objective) as log:
        outputs = objective(
            build_micro_batch(rows, classifier.collate, CUDA, LossSpec(1), is_fixed=True)
        )
    assert {output.device for output in outputs} == {CUDA}
    assert outputs[0].dtype == torch.float32
    # AEN reads the maximum aspect length on the host. With several views, it is never captured.
    assert log.host_read_count == (head == "aen")


def test_scoring_forward_with_bfloat16_weights_and_windows(encoder):
    classifier, tokenizer = create_untrained_classifier(encoder, "aan", max_length=12, windows=4)
    classifier.kernels = Kernels(fused_qkv=True, flash_attention=True)
    documents = [
        document.tokens for document in tokenizer(to_example_table(generate_aspect_records(3)))
    ]

    def compute_token_logits(ids):
        return classifier(
            classifier.collate(tokenizer.build_single_token_documents(ids), CUDA)
        ).logits

    with move_to_fake_cuda(classifier, torch.bfloat16):
        token_logits = TokenLogitCache(
            compute_token_logits, classifier.encoder.config.vocab_size, 3, CUDA
        )
        token_logits.cache_new_tokens(documents)
        output = classifier(batch := classifier.collate(documents, CUDA))
        weights = token_logits.compute_signed_attention(output, batch)
        masked_predictions = classifier.head.predict_with_masked_concepts(output)
    assert batch.encoder_inputs is not None
    assert (weights.device, weights.shape, masked_predictions.device) == (
        CUDA,
        batch.is_word.shape,
        CUDA,
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_huggingface_classifier_forward_runs_on_fake_cuda(tmp_path, family):
    classifier = load_huggingface_classifier(
        save_external_classifier(tmp_path, family), create_tiny_settings(None), None
    )
    classifier.kernels = Kernels(fused_qkv=True, flash_attention=True)
    with move_to_fake_cuda(classifier, torch.bfloat16):
        logits = classifier(classifier.collate(DOCUMENTS, CUDA)).logits
    assert (logits.device, logits.shape, logits.dtype) == (CUDA, (3, 2), torch.float32)


def test_fake_tensors_reject_mixed_devices(encoder):
    classifier, _ = create_untrained_classifier(encoder, "aan")
    with move_to_fake_cuda(classifier), pytest.raises(RuntimeError, match="two devices"):
        classifier(classifier.collate(DOCUMENTS, "cpu"))
