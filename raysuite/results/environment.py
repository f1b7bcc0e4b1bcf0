"""The results of `doctor`, `setup`, `check` and the functions that manage jobs."""

from typing import Any, NotRequired, TypedDict

from raysuite.results.scoring import KernelRecord


class ComponentCheck(TypedDict):
    """The status of one component of the installation."""

    name: str  #: The component, such as `python` or `GPUs`.
    ok: bool  #: False if the component is required, and missing or faulty.
    found: str  #: The version or state that was found.
    fix: str | None  #: How to install or repair the component, if that is needed.


class DoctorResult(TypedDict):
    """The status of the installation."""

    ok: bool  #: Whether every check passed.
    checks: list[ComponentCheck]  #: The status of each component.


class SetupResult(TypedDict):
    """The TextFlint environment that `setup` installed."""

    textflint: str  #: The version of TextFlint.
    spacy: str  #: The version of spaCy.
    nltk: str  #: The version of NLTK.
    resources: str  #: A hash of the resource files.
    home: str  #: The directory of the environment.
    nodes: list[str]  #: The cluster nodes on which it was installed.


class NodeDescription(TypedDict):
    """The resources and software of one Ray node."""

    name: str  #: The host name, with a prefix of the node ID.
    id: str  #: The Ray node ID.
    cpus: int  #: The number of CPU cores.
    gpus: int  #: The number of GPUs.
    gpu_models: list[str]  #: The distinct GPU models.
    versions: dict[str, str | None]  #: The versions of Python, CUDA, the driver and libraries.


class TrainingCheck(TypedDict):
    """The outcome of training with a resume from a checkpoint."""

    node_count: int  #: The number of nodes that trained.
    resumed_after_step: int  #: The step of the restored checkpoint.
    is_restored: bool  #: Whether every worker restored its weights and optimizer state.
    skipped_steps: int  #: The number of steps skipped because a gradient overflowed.
    dev_loss: float  #: The final loss on the dev split.
    kernels: KernelRecord  #: The kernels that training used.


class ScorerDescription(TypedDict):
    """One GPU or CPU process that scored documents."""

    node_id: str  #: The Ray node ID.
    gpu_id: str | None  #: The Ray GPU ID, or None for a CPU worker.
    device: str  #: The device type: `cpu` or `cuda`.
    kernels: KernelRecord  #: The kernels that the scorer used.


class AuditCheck(TypedDict):
    """The outcome of an audit on all workers."""

    rows: int  #: The number of scored rows.
    method: str  #: The attribution method.
    scorers: list[ScorerDescription]  #: The workers that scored.
    largest_difference: float  #: The maximum difference between their scores of the same rows.


class ThroughputComparison(TypedDict):
    """One worker's training speed with `raysuite` and with a `transformers` loop."""

    batch_size: int  #: The number of rows per step.
    precision: dict[str, str]  #: The floating-point type, by implementation.
    tokens_per_second: dict[str, dict[str, float | None]]  #: By workload, then implementation.
    transformers_error: str | None  #: The error message, if the `transformers` loop failed.


class CheckResult(TypedDict):
    """The content of `summary.json`. With one worker, the comparison keys are None."""

    format_version: int  #: The format version of `summary.json`.
    passed: bool  #: Whether `failures` is empty.
    failures: list[str]  #: A message for each violated pass condition.
    workers: int  #: The number of workers.
    batch_size: int  #: The number of rows per step, over all workers.
    backend: str  #: The `torch.distributed` backend.
    steps: int  #: The number of optimizer steps.
    annotated_rows: int  #: The number of rows whose opinion words IEGA supervised.
    comparison_passed: bool | None  #: Whether all workers learn the same weights as one worker.
    largest_difference: float | None  #: The maximum absolute difference between those weights.
    relative_difference: float | None  #: Their L2 distance, relative to the total update.
    tokens_per_second: dict[str, float] | None  #: The throughput of `one` and of `all` workers.
    efficiency: float | None  #: The speedup divided by the number of workers.
    training: TrainingCheck  #: The outcome of training and resuming.
    audit: AuditCheck  #: The outcome of the audit.
    throughput: ThroughputComparison  #: The speed relative to `transformers`.
    nodes: list[NodeDescription]  #: The nodes of the cluster.
    out: str  #: The output directory.


class JobResult(TypedDict):
    """The state of a submitted job."""

    job: str  #: The job ID.
    status: str  #: `pending`, `running`, `succeeded`, `failed` or `stopped`.
    exit_code: int | None  #: The exit code, or None until the job ends.
    command: str  #: The command line that the job runs.
    started: str  #: The start time, in ISO 8601 format and UTC.
    message: str | None  #: Ray's description of the status.
    result: NotRequired[dict[str, Any] | None]  #: For a followed job: its `--json` output, if any.


class JobsResult(TypedDict):
    """The jobs that raysuite has submitted to a cluster."""

    jobs: list[JobResult]  #: The jobs, oldest first.
