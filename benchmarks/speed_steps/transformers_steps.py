"""The transformers baseline step for a workload. `raysuite check` uses the same baseline."""

from collections.abc import Callable

import torch

from raysuite.diagnostics.transformers_baseline import BaselineConfig, build_baseline_step
from raysuite.training.rows import TokenizedRows
from speed_steps.workloads import Workload


def create_transformers_step(
    workload: Workload, config: BaselineConfig
) -> Callable[[TokenizedRows], None]:
    model_settings = workload.job.settings.model
    return build_baseline_step(
        config,
        model_settings.encoder,
        len(workload.job.labels),
        model_settings.encoder_dropout,
        torch.device(workload.device),
        is_training=workload.spec.is_training,
        uses_iega=bool(workload.spec.annotated_fraction),
    )
