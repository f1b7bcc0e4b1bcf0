"""Saving and restoring training checkpoints and the best weights so far.

A checkpoint holds the unsharded weights and Adam state by parameter name, so it can be resumed at
any ZeRO stage and world size. DeepSpeed's own checkpoints are pickles that need a shared disk and
the same number of workers. Only the latest checkpoint and best weights are kept. Rank 0 writes them
in a background thread, from a snapshot in host memory.
"""

import copy
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as deepspeed_utils
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from raysuite.cluster.worker import broadcast_from_rank_zero
from raysuite.errors import JobError
from raysuite.models.weights import WeightSnapshot
from raysuite.storage.atomic import remove_temporary_files, write_atomically
from raysuite.storage.cache import download_temporarily
from raysuite.storage.filesystem import list_children, remove_path
from raysuite.training.job import RunDirectory, TrainingState
from raysuite.training.metrics_logger import LOWER_LEARNING_RATE_HINT
from raysuite.training.trainer import Trainer

_ADAM_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
_LOSS_SCALE_KEY = "loss_scale"

_POLL_INTERVAL_SECONDS = 5


def iter_checkpoint_tensors(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and unsharded value of each trained weight and Adam state tensor.

    This is a collective operation, and every rank receives every tensor.
    """
    optimizer_states, master_weights = trainer.optimizer.state, _get_master_weights(trainer)
    if not master_weights:
        _initialize_zero_optimizer_state(trainer, step=torch.zeros(()))
    for name, parameter in trainer.trained_parameters.items():
        if master_weights:
            weight, state = master_weights[name], optimizer_states.get(master_weights[name], {})
        else:
            weight = deepspeed_utils.safe_get_full_fp32_param(parameter)
            state = {
                moment_key: deepspeed_utils.safe_get_full_optimizer_state(parameter, moment_key)
                for moment_key in _ADAM_MOMENT_KEYS
            }
            state["step"] = next(
                parameter_state["step"]
                for parameter_state in optimizer_states.values()
                if parameter_state
            )
        yield f"{name}/weight", weight.detach()
        yield from ((f"{name}/{key}", value) for key, value in state.items())
    if trainer.precision == "float16":
        yield _LOSS_SCALE_KEY, torch.tensor(float(trainer.engine.optimizer.loss_scale))


@torch.no_grad()
def load_checkpoint_tensors(trainer: Trainer, checkpoint_file: Any) -> None:
    """Load the weights, Adam state and loss scale from an open safetensors file into `trainer`.

    All ranks must call this together.
    """
    stored_keys, master_weights = set(checkpoint_file.keys()), _get_master_weights(trainer)
    if not master_weights:
        _initialize_zero_optimizer_state(
            trainer, checkpoint_file.get_tensor(f"{next(iter(trainer.trained_parameters))}/step")
        )
    for name, parameter in trainer.trained_parameters.items():
        weight = checkpoint_file.get_tensor(f"{name}/weight")
        # Adam has no state for a parameter that never had a gradient.
        keys = (*_ADAM_MOMENT_KEYS, "step") if f"{name}/step" in stored_keys else ()
        state = {key: checkpoint_file.get_tensor(f"{name}/{key}") for key in keys}
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.copy_(weight)
        if master_weights:
            master_weight = master_weights[name].copy_(weight)
            trainer.optimizer.state[master_weight] = {
                state_key: tensor.to(master_weight.device) for state_key, tensor in state.items()
            }
        else:
            _set_zero_shards(trainer, parameter, weight, state)
    if _LOSS_SCALE_KEY in stored_keys and trainer.precision == "float16":
        trainer.engine.optimizer.loss_scale = checkpoint_file.get_tensor(_LOSS_SCALE_KEY).item()


def _get_master_weights(trainer: Trainer) -> dict[str, Tensor]:
    """Return the tensors that Adam updates, by parameter name, or an empty dict under ZeRO.

    They are the parameters themselves, or their float32 copies when training in float16.
    """
    if trainer.job.settings.deepspeed.zero_stage:
        return {}
    optimizer_parameters = [
        parameter for group in trainer.optimizer.param_groups for parameter in group["params"]
    ]
    return dict(zip(trainer.trained_parameters, optimizer_parameters, strict=True))


def _initialize_zero_optimizer_state(trainer: Trainer, step: Tensor) -> None:
    """Create zeroed Adam moments with step count `step` for each ZeRO partition that has none.

    Adam would otherwise create its state only during its first update.
    """
    zero_optimizer = trainer.engine.optimizer
    is_stage_3 = trainer.job.settings.deepspeed.zero_stage == 3
    optimizer_parameters = [
        parameter for group in trainer.optimizer.param_groups for parameter in group["params"]
    ]
    for flat_partition in (
        zero_optimizer.fp32_partitioned_groups_flat if is_stage_3 else optimizer_parameters
    ):
        if not trainer.optimizer.state[flat_partition]:
            moments = {key: torch.zeros_like(flat_partition) for key in _ADAM_MOMENT_KEYS}
            trainer.optimizer.state[flat_partition] = moments | {
                "step": step.to(flat_partition.device, copy=True)
            }
    # ZeRO itself links the state of the first parameter group only.
    if not is_stage_3:
        zero_optimizer._hp_optimizer_states_linked = False
        zero_optimizer._lazy_init_hp_params_optimizer_state()


def _set_zero_shards(
    trainer: Trainer, parameter: nn.Parameter, weight: Tensor, state: dict[str, Tensor]
) -> None:
    """Copy this rank's shard of the unsharded `weight` and Adam `state` into ZeRO's partitions."""
    if trainer.job.settings.deepspeed.zero_stage < 3:
        deepspeed_utils.safe_set_full_fp32_param(parameter, weight)
        for key in _ADAM_MOMENT_KEYS:
            deepspeed_utils.safe_set_full_optimizer_state(parameter, state[key], key)
        return

    # ZeRO 3's setter for unsharded tensors does not pad the last shard.
    def get_local_shard(full_tensor: Tensor) -> Tensor:
        """Return this rank's slice of the flattened `full_tensor`, zero-padded to `shard_size`."""
        shard_size = parameter.ds_tensor.numel()  # type: ignore[attr-defined]
        shard = full_tensor.flatten()[trainer.rank * shard_size :][:shard_size]
        return nn.functional.pad(shard, (0, shard_size - len(shard)))

    deepspeed_utils.safe_set_local_fp32_param(parameter, get_local_shard(weight))
    for key in _ADAM_MOMENT_KEYS:
        deepspeed_utils.safe_set_local_optimizer_state(parameter, get_local_shard(state[key]), key)


class CheckpointTimer:
    """Decides when `train.checkpoint_steps` or `train.checkpoint_minutes` requires a checkpoint.

    All ranks follow the clock of rank 0. Broadcasting its time synchronizes the GPU with the host,
    so the clock is polled only every few seconds.
    """

    def __init__(self, trainer: Trainer, step: int) -> None:
        self._trainer, self._settings = trainer, trainer.job.settings.train
        self.restart(step)

    def restart(self, step: int) -> None:
        """Start a new checkpoint interval at `step`."""
        self._start_time, self._start_step, self._next_poll_step = time.monotonic(), step, step + 1

    def is_due(self, step: int) -> bool:
        """Return whether to save a checkpoint after `step`. All ranks must call this together."""
        if self._settings.checkpoint_steps and step % self._settings.checkpoint_steps == 0:
            return True
        if step < self._next_poll_step:
            return False
        elapsed_seconds = torch.tensor(
            time.monotonic() - self._start_time, device=self._trainer.device
        )
        dist.broadcast(elapsed_seconds, src=0)
        remaining_seconds = 60 * self._settings.checkpoint_minutes - float(elapsed_seconds)
        elapsed_steps = step - self._start_step
        steps_until_poll = (
            elapsed_steps
            * min(remaining_seconds, _POLL_INTERVAL_SECONDS)
            / max(float(elapsed_seconds), 1e-6)
        )
        self._next_poll_step = step + min(int(steps_until_poll), 8 * elapsed_steps)
        return remaining_seconds <= 0


def restore_checkpoint(trainer: Trainer) -> TrainingState:
    """Load the last committed checkpoint into `trainer`, if any, and return its training state."""
    run_directory = trainer.job.directory
    state = broadcast_from_rank_zero(run_directory.load_state)
    if state.step:
        with (
            download_temporarily(run_directory.get_checkpoint_path(state.step)) as path,
            safe_open(path, "pt") as checkpoint_file,
        ):
            load_checkpoint_tensors(trainer, checkpoint_file)
    state.workers, state.precision = trainer.world_size, trainer.precision
    return state


class CheckpointWriter:
    """Saves checkpoints while training continues. At most one snapshot exists at a time."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._executor = trainer, ThreadPoolExecutor(1)
        self._write_future: Future[None] | None = None

    def start_save(self, state: TrainingState) -> None:
        """Wait for the previous write, snapshot the trainer and `state`, and start writing them.

        All ranks must call this together, and only rank 0 writes. A finished run needs only its
        best weights. Raise `JobError` if a checkpoint tensor is NaN or infinite.
        """
        self.wait_for_commit()
        trainer = self._trainer
        tensors = None if state.finished else _snapshot_checkpoint_tensors(trainer, state.step)
        best_weights = _snapshot_weights(trainer) if state.best_step == state.step else None
        if trainer.rank == 0:
            self._write_future = self._executor.submit(
                _write_snapshot, trainer.job.directory, copy.deepcopy(state), tensors, best_weights
            )

    def wait_for_commit(self) -> None:
        """Block all ranks until the last snapshot is committed, or raise its error on rank 0."""
        if self._write_future:
            self._write_future.result()
        dist.barrier()

    def raise_if_failed(self) -> None:
        """Raise the error of the last write if it has failed, without waiting for it."""
        if self._write_future and self._write_future.done():
            self._write_future.result()

    def close(self) -> None:
        """Let a pending write end, so that a failed run keeps its last valid checkpoint."""
        self._executor.shutdown()


def _snapshot_checkpoint_tensors(trainer: Trainer, step: int) -> dict[str, Tensor]:
    """Return host copies of the checkpoint's tensors on rank 0, and an empty dict elsewhere."""
    tensors, is_finite = {}, True
    for name, tensor in iter_checkpoint_tensors(trainer):
        is_finite = is_finite and bool(tensor.isfinite().all())
        if trainer.rank == 0:
            tensors[name] = tensor.to("cpu", copy=True).contiguous()
    # The loss would become NaN only in the next step, after this checkpoint was saved.
    if not is_finite:
        raise JobError(
            f"The weights are NaN or infinite at step {step}. {LOWER_LEARNING_RATE_HINT}"
        )
    return tensors


def _snapshot_weights(trainer: Trainer) -> WeightSnapshot | None:
    """Return a host copy of the trained weights on rank 0, and None elsewhere."""
    should_save_encoder = not trainer.job.settings.model.freeze_encoder
    # Under ZeRO 3, each worker holds only a slice of every parameter.
    with deepspeed.zero.GatheredParameters(list(trainer.engine.parameters())):
        if trainer.rank == 0:
            return WeightSnapshot.from_classifier(trainer.classifier, should_save_encoder)
    return None


def _write_snapshot(
    run_directory: RunDirectory,
    state: TrainingState,
    tensors: dict[str, Tensor] | None,
    best_weights: WeightSnapshot | None,
) -> None:
    """Write the checkpoint and any new best weights, commit `state`, and delete older files.

    In this order, the stored state refers to complete files wherever the process dies.
    """
    checkpoint_path = run_directory.get_checkpoint_path(state.step)
    best_weights_path = run_directory.get_best_weights_path(state.best_step)
    if tensors is not None:
        with write_atomically(checkpoint_path) as temporary_path:
            save_file(tensors, temporary_path)
    if best_weights:
        with write_atomically(best_weights_path) as temporary_path:
            best_weights.save(temporary_path)
    run_directory.commit_state(state)
    remove_temporary_files(run_directory.checkpoints)
    current_paths = (checkpoint_path, best_weights_path)
    for entry in list_children(run_directory.checkpoints):
        if entry.name.startswith(("step-", "best-")) and entry not in current_paths:
            remove_path(entry)
