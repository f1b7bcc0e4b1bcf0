"""Initializing the DeepSpeed engine, and selecting one precision and kernel set for all ranks."""

import logging
from dataclasses import replace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from raysuite.config.loader import merge_nested_dicts
from raysuite.config.schema import Settings
from raysuite.errors import UserError
from raysuite.models.classifier import Classifier
from raysuite.models.kernels import FAST_KERNELS, Kernels, plan_kernels, supports_bfloat16
from raysuite.models.self_test import ObjectiveSpec, find_kernel_failures
from raysuite.training.config_resolution import find_graph_conflict, get_second_order_settings
from raysuite.training.cuda_graphs import CAPTURERS
from raysuite.training.job import TrainingJob
from raysuite.training.objective import Objective, register_gradient_clipping

# The default is 500 million, which every step would allocate for a model of any size.
_REDUCE_BUCKET_SIZE = 50_000_000


def select_autocast_dtype(settings: Settings, precision: str) -> torch.dtype | None:
    """Return the half-precision dtype for autocast over float32 weights, or None to disable it."""
    if precision == "float32":
        return None
    has_float32_weights = settings.model.freeze_encoder or uses_torch_optimizer_step(
        settings, precision
    )
    return getattr(torch, precision) if has_float32_weights else None


def initialize_engine(
    objective: Objective, optimizer: Any, job: TrainingJob, precision: str
) -> Any:
    """Wrap `objective` and `optimizer` in a DeepSpeed engine that is configured from `job`."""
    # DeepSpeed would spend a minute compiling a shared-memory all-reduce, and gloo is sufficient.
    # The table is replaced, because reading it first would probe every operator for about 2 s.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    deepspeed.utils.logger.setLevel(logging.WARNING)
    config = merge_nested_dicts(
        _build_deepspeed_config(job.settings, precision), job.deepspeed_json
    )
    uses_torch_step = uses_torch_optimizer_step(job.settings, precision)
    clip_norm = job.settings.train.clip_norm
    config["gradient_clipping"] = 0.0 if uses_torch_step else clip_norm
    try:
        engine, *_ = deepspeed.initialize(model=objective, optimizer=optimizer, config=config)
    except (ValueError, AssertionError) as error:
        raise UserError(f"DeepSpeed refuses the deepspeed.* settings: {error}") from error
    if uses_torch_step and clip_norm:
        register_gradient_clipping(optimizer, list(objective.parameters()), clip_norm)
    if uses_torch_step and engine.world_size == 1:
        # With one worker, the all-reduce would only copy each gradient to a buffer and back.
        engine.enable_backward_allreduce = False
    return engine


def attach_persistent_embedding_gradient(embedding: Any, engine: Any) -> None:
    """Accumulate the sparse gradients of `embedding` in one dense buffer that is reused.

    Otherwise each micro-batch allocates a zeroed table, which costs a CPU up to 4% of a step.
    """
    gradient, embedding.sparse = torch.zeros_like(embedding.weight), True

    def attach_gradient(*_: Any) -> None:
        """Zero the persistent `gradient` and attach it to the embedding, if that has none."""
        if embedding.weight.grad is None:  # each optimizer step sets it to None
            embedding.weight.grad = gradient.zero_()

    engine.module.register_forward_pre_hook(attach_gradient)


def uses_torch_optimizer_step(settings: Settings, precision: str) -> bool:
    """Return whether DeepSpeed calls torch's fused optimizer directly, without a wrapper.

    Without ZeRO, DeepSpeed's own bfloat16 step synchronizes with the GPU once per parameter, and
    its gradient clipping synchronizes too. In that case the weights stay in float32, and torch
    clips the gradients.
    """
    return settings.deepspeed.zero_stage == 0 and precision != "float16"


def _build_deepspeed_config(settings: Settings, precision: str) -> dict[str, Any]:
    """Return the DeepSpeed config for `settings`, before the user's JSON is merged into it."""
    zero_config: dict[str, Any] = {
        "stage": settings.deepspeed.zero_stage,
        "reduce_bucket_size": _REDUCE_BUCKET_SIZE,
    }
    if settings.deepspeed.offload_optimizer:
        zero_config["offload_optimizer"] = {"device": "cpu"}
    return {
        # The training loop sets the number of micro-batches per step, and scales the loss itself.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "timers": {"throughput": {"enabled": False}},  # it synchronizes the GPU in every step
        "zero_optimization": zero_config,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU Adam needs a compiler
        "bf16": {
            "enabled": precision == "bfloat16"
            and not uses_torch_optimizer_step(settings, precision)
        },
        # From the default of 2**16, a short run would lose its first steps to overflow.
        "fp16": {"enabled": precision == "float16", "initial_scale_power": 10},
    }


def select_precision(settings: Settings, device: torch.device) -> str:
    """Resolve `deepspeed.precision`. All ranks call this together."""
    if settings.deepspeed.precision != "auto":
        return settings.deepspeed.precision
    if device.type != "cuda" or settings.model.vectors:
        return "float32"
    if all(_gather_from_ranks(supports_bfloat16(device))):
        return "bfloat16"
    # In float16, LayerNorm's second derivative overflows at any loss scale.
    return "float32" if get_second_order_settings(settings) else "float16"


def select_kernels(
    job: TrainingJob, classifier: Classifier, device: torch.device, precision: str
) -> Kernels:
    """Return the kernels that every rank supports and that pass every rank's self-test."""
    settings, encoder = job.settings, classifier.encoder
    autocast = select_autocast_dtype(settings, precision)
    if not (classifier.is_packed and settings.speed.packed):
        return Kernels(packed=False, autocast=autocast)
    planned_kernels = replace(
        _plan_training_kernels(job, encoder, device, precision), autocast=autocast
    )
    kernels_by_rank = _gather_from_ranks(planned_kernels)
    common_flags = {
        name: all(getattr(rank_kernels, name) for rank_kernels in kernels_by_rank)
        for name in FAST_KERNELS
    }
    planned_kernels = replace(planned_kernels, **common_flags)  # type: ignore[arg-type]
    # An external model has no `model.head`, and graphs never capture a head with several views.
    head = settings.model.head if classifier.head.views == ("all",) else None
    objective_spec = ObjectiveSpec(
        head, classifier.head.use_first_token_only, get_second_order_settings(settings)
    )
    failures = find_kernel_failures(
        planned_kernels, settings.speed, encoder.config, device, precision, objective_spec
    )
    failures = {
        name: cause
        for rank_failures in _gather_from_ranks(failures)
        for name, cause in rank_failures.items()
    }
    kernels = planned_kernels.disable(failures)
    if not _should_use_graphs(settings, kernels):
        return replace(kernels, cuda_graphs=False, optimizer_in_graph=False)
    return kernels


def _should_use_graphs(settings: Settings, kernels: Kernels) -> bool:
    """Return `speed.cuda_graphs` if it is set, or else whether CUDA graphs should be faster."""
    if settings.speed.cuda_graphs is not None:
        return settings.speed.cuda_graphs
    # Without flash attention, padding sequences double the work of attention. That is negligible
    # only for sentences.
    return kernels.flash_attention or settings.model.reads_aspects


def _plan_training_kernels(
    job: TrainingJob, encoder: Any, device: torch.device, precision: str
) -> Kernels:
    """Return the kernels that this rank would use for `job`, before the self-test."""
    settings, token_count = job.settings, job.encoder_token_count / dist.get_world_size()
    kernels = plan_kernels(settings.speed, encoder, device, precision, token_count)
    # ZeRO 3 gathers a module's weights in that module's hooks, which these kernels bypass.
    if settings.deepspeed.zero_stage == 3:
        kernels = replace(kernels, fused_qkv=False, compiled=False)
    can_capture = device.type in CAPTURERS and not find_graph_conflict(settings, precision)
    if not (can_capture and _should_use_graphs(settings, kernels)):
        return kernels
    # ZeRO's step waits for the host, and a user's JSON may configure what `engine.step` does.
    is_step_capturable = uses_torch_optimizer_step(settings, precision) and not job.deepspeed_json
    return replace(kernels, cuda_graphs=True, optimizer_in_graph=is_step_capturable)


def _gather_from_ranks[Value](value: Value) -> list[Value]:
    """Return the `value` of every rank, in rank order. All ranks must call this together."""
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
