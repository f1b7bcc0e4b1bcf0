"""Plan how many workers to start and their resources, and reject infeasible requests early."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import ray

from raysuite.cluster import node_pool
from raysuite.cluster.node_pool import (
    AUTOSCALING_VARIABLE,
    Node,
    list_addable_nodes,
    list_alive_nodes,
)
from raysuite.cluster.ray_internals import detect_cpu_count, detect_gpu_count
from raysuite.cluster.ray_runtime import is_embedded
from raysuite.config.schema import ClusterSettings, Settings
from raysuite.devices import GPU_REQUIREMENTS, find_gpu_problem
from raysuite.errors import JobError, UserError

# Beyond these limits, more threads per process or more model replicas per node gain little.
_MAX_THREADS = 16
_PROCESSES_PER_NODE = 8
_TOKENIZERS_PER_GPU = 10
# With fewer rows in a step, a GPU spends more time exchanging gradients than computing them.
_MIN_ROWS_PER_GPU = 16

LogFunction = Callable[[str], None]


@dataclass(frozen=True)
class WorkerGroupSpec:
    """The number of workers in a group, and the resources of each worker."""

    count: int
    cpus_per_worker: int
    use_gpu: bool
    spare_cpu_count: int = 0  # CPUs available to tokenize for the workers
    workers_per_gpu: int = 1  # workers that share one GPU, including those of other trials

    @property
    def bundles(self) -> node_pool.Bundles:
        """Return one placement group bundle for each worker."""
        return [{"CPU": self.cpus_per_worker, "GPU": int(self.use_gpu)} for _ in range(self.count)]

    def can_fit_on(self, nodes: list[Node]) -> bool:
        """Return whether the total resources of `nodes` suffice for all workers."""
        return _compute_worker_capacity(nodes, self.use_gpu, self.cpus_per_worker) >= self.count

    def __str__(self) -> str:
        return f"{self.count} {'GPU' if self.use_gpu else 'CPU'} worker{'s' * (self.count > 1)}"


def check_local_capacity(settings: ClusterSettings) -> None:
    """Raise `UserError` if an embedded Ray could not schedule the workers, before starting it."""
    if settings.resolved_address is None and not ray.is_initialized():
        node = Node(settings.cpus or detect_cpu_count(), count_local_gpus(settings))
        plan_workers(settings, [node], default_cpu_worker_count=1)


def count_local_gpus(settings: ClusterSettings) -> int:
    """Return the GPU count for an embedded Ray, without GPUs that torch cannot use."""
    gpu_count = detect_gpu_count()
    if gpu_count and settings.device != "cpu" and (problem := find_gpu_problem()):
        if settings.device == "gpu":
            raise UserError(f"cluster.device=gpu, but {problem}. {GPU_REQUIREMENTS}")
        return 0
    return gpu_count


def check_cluster_capacity(settings: ClusterSettings) -> None:
    """Raise `UserError` if `cluster.workers` exceeds the capacity of the fully scaled cluster.

    Call this at the start of a command: it also resets the scale-up timeout. Later stages continue
    with whichever nodes remain.
    """
    node_pool.scale_up_timed_out.clear()
    if settings.workers:
        plan_workers(
            settings, list_alive_nodes() + list_addable_nodes(), default_cpu_worker_count=1
        )


def uses_gpus(settings: ClusterSettings) -> bool:
    """Return whether workers will run on GPUs, counting nodes that the autoscaler can add."""
    return _should_use_gpus(settings, list_alive_nodes() + list_addable_nodes())


def plan_training_workers(settings: ClusterSettings, log_info: LogFunction) -> WorkerGroupSpec:
    """Wait for the required nodes, and plan the training workers.

    The default is one worker per GPU, or a single CPU worker.
    """
    workers = plan_workers(*_acquire_capacity(settings, log_info), default_cpu_worker_count=1)
    # An autoscaler that raysuite knows nothing about may have scaled its GPU nodes to zero.
    is_fallback = settings.device == "auto" and not workers.use_gpu and not list_addable_nodes()
    if is_fallback and (hint := _describe_autoscaling_variable(settings)):
        log_info(f"No GPU is up, so training runs on CPUs.{hint}")
    return workers


def clip_workers_to_batch_size(
    workers: WorkerGroupSpec, settings: Settings, log_info: LogFunction
) -> WorkerGroupSpec:
    """Return `workers` without the GPUs that `train.batch_size` is too small for.

    The count stays if `cluster.workers` is set, or under ZeRO, where fewer GPUs might run out of
    memory. The batch size never changes, so the result does not depend on the worker count.
    """
    batch_size = settings.train.batch_size
    max_count = max(batch_size // _MIN_ROWS_PER_GPU, 1)
    if not workers.use_gpu or workers.count <= max_count:
        return workers
    problem = (
        f"train.batch_size={batch_size} gives each of {workers.count} GPUs fewer than "
        f"{_MIN_ROWS_PER_GPU} rows a step"
    )
    advice = f"Raise train.batch_size to {_MIN_ROWS_PER_GPU * workers.count} or more"
    if settings.cluster.workers or settings.deepspeed.zero_stage:
        log_info(
            f"{problem}, which may be slower than fewer GPUs. {advice}, or lower cluster.workers."
        )
        return workers
    log_info(f"{problem}, so training uses {max_count}. {advice} to use all of them.")
    return replace(workers, count=max_count)


def add_offload_cpus(workers: WorkerGroupSpec, nodes: list[Node]) -> WorkerGroupSpec:
    """Divide each node's CPUs among its GPU workers, for optimizer steps offloaded to the CPU."""
    if not workers.use_gpu:
        return workers
    # One core stays free for Ray Data tasks, which may have to recompute a lost block.
    cpu_counts = [
        (node.cpu_count - 1) // (node.gpu_count * workers.workers_per_gpu)
        for node in nodes
        if node.gpu_count
    ]
    return replace(
        workers, cpus_per_worker=max(workers.cpus_per_worker, min(*cpu_counts, _MAX_THREADS))
    )


def plan_cluster_wide_workers(settings: ClusterSettings, log_info: LogFunction) -> WorkerGroupSpec:
    """Plan workers that span the cluster: by default one per GPU.

    Without GPUs, plan one per node that has CPUs, and at least two if they fit.
    """
    settings, nodes = _acquire_capacity(settings, log_info, worker_count=settings.workers or 2)
    default_worker_count = max(sum(node.cpu_count > 0 for node in nodes), 2)
    return plan_workers(
        settings,
        nodes,
        default_cpu_worker_count=min(
            default_worker_count, _compute_worker_capacity(nodes, use_gpu=False)
        ),
    )


def plan_scoring_workers(
    settings: ClusterSettings, max_worker_count: int, log_info: LogFunction
) -> WorkerGroupSpec:
    """Wait for the required nodes, and plan the scoring workers and their tokenizer CPUs.

    `max_worker_count` limits the default worker count. On CPUs, several processes are faster than
    one multithreaded process, because all of their work runs in parallel.
    """
    settings, nodes = _acquire_capacity(settings, log_info)
    workers = plan_workers(settings, nodes, _count_default_cpu_workers(nodes), max_worker_count)
    if not workers.use_gpu:
        return workers
    spare_cpu_count = sum(node.cpu_count for node in nodes) - workers.count
    return replace(
        workers,
        spare_cpu_count=min(spare_cpu_count, _TOKENIZERS_PER_GPU * workers.count, max_worker_count),
    )


def plan_cpu_worker_count(
    settings: ClusterSettings, max_worker_count: int, log_info: LogFunction
) -> int:
    """Return how many single-CPU workers to start, up to `max_worker_count`, ignoring GPUs."""
    settings, nodes = _acquire_capacity(settings.model_copy(update={"device": "cpu"}), log_info)
    return max(min(settings.workers or sum(node.cpu_count for node in nodes), max_worker_count), 1)


def acquire_trial_workers(
    settings: ClusterSettings,
    trials_per_gpu: int,
    requested_concurrency: int | None,
    max_trial_count: int | None,
    log_info: LogFunction,
) -> tuple[WorkerGroupSpec, int]:
    """Wait for a sweep's nodes, and return one trial's workers and the concurrent trial count."""
    concurrency = min(requested_concurrency or 1, max_trial_count or requested_concurrency or 1)
    required_worker_count = math.ceil((settings.workers or 1) * concurrency / trials_per_gpu)

    def plan_on_nodes(nodes: list[Node], log_info: LogFunction) -> tuple[WorkerGroupSpec, int]:
        """Return one trial's workers and the concurrent trial count that fit on `nodes`."""
        clipped_settings = _clip_workers_to_capacity(settings, nodes, log_info)
        return plan_trial_workers(
            clipped_settings, nodes, trials_per_gpu, requested_concurrency, max_trial_count
        )

    def can_start_early(expected_nodes: list[Node]) -> bool:
        """Return whether trials can start before all of `expected_nodes` are alive."""
        # Tune queues one-worker trials. Larger ones would race for the nodes that are up, and
        # each that timed out while starting its workers would use up a retry.
        workers, _ = plan_on_nodes(expected_nodes, lambda _: None)
        return workers.count == 1 and workers.can_fit_on(list_alive_nodes())

    return plan_on_nodes(
        _acquire_nodes(settings, required_worker_count, log_info, can_start_early), log_info
    )


def select_nodes_to_add(
    settings: ClusterSettings, worker_count: int, alive_nodes: list[Node], addable_nodes: list[Node]
) -> list[Node]:
    """Return the fewest `addable_nodes` needed to fit `worker_count` workers, CPU nodes first.

    Nodes cost money, so none is added beyond the request, or if the alive nodes suffice.
    """
    use_gpu, selected_nodes = _should_use_gpus(settings, alive_nodes + addable_nodes), list[Node]()
    usable_nodes = [node for node in addable_nodes if _compute_worker_capacity([node], use_gpu)]
    for node in sorted(usable_nodes, key=lambda node: node.gpu_count > 0):
        if _compute_worker_capacity(alive_nodes + selected_nodes, use_gpu) < worker_count:
            selected_nodes.append(node)
    return selected_nodes


def plan_trial_workers(
    settings: ClusterSettings,
    nodes: list[Node],
    trials_per_gpu: int,
    requested_concurrency: int | None,
    max_trial_count: int | None,
) -> tuple[WorkerGroupSpec, int]:
    """Return one trial's workers, and how many such trials fit on `nodes` without queueing."""
    virtual_nodes = [replace(node, gpu_count=node.gpu_count * trials_per_gpu) for node in nodes]

    def plan_for_count(
        worker_count: int | None, default_cpu_worker_count: int = 1
    ) -> WorkerGroupSpec:
        """Plan `worker_count` workers, counting each GPU `trials_per_gpu` times."""
        return plan_workers(
            settings.model_copy(update={"workers": worker_count}),
            virtual_nodes,
            default_cpu_worker_count,
        )

    workers_per_trial = plan_for_count(settings.workers or 1).count
    cpu_worker_count = (
        sum(node.cpu_count for node in nodes)
        if requested_concurrency
        else _count_default_cpu_workers(nodes)
    )
    trial_capacity = max(plan_for_count(None, cpu_worker_count).count // workers_per_trial, 1)
    concurrency = min(
        trial_capacity, requested_concurrency or trial_capacity, max_trial_count or trial_capacity
    )
    return replace(
        plan_for_count(concurrency * workers_per_trial),
        count=workers_per_trial,
        workers_per_gpu=trials_per_gpu,
    ), concurrency


def plan_workers(
    settings: ClusterSettings,
    nodes: list[Node],
    default_cpu_worker_count: int,
    max_worker_count: int | None = None,
) -> WorkerGroupSpec:
    """Choose the worker count, the device and the CPUs per worker for `nodes`.

    Unless `cluster.workers` is set, plan one worker per GPU, or else `default_cpu_worker_count`, up
    to `max_worker_count`. Raise `UserError` if the workers do not fit.
    """
    use_gpu = _should_use_gpus(settings, nodes)
    get_capacity = partial(_compute_worker_capacity, nodes, use_gpu)
    worker_count = settings.workers or max(
        get_capacity(1) if use_gpu else default_cpu_worker_count, 1
    )
    if settings.workers is None and max_worker_count is not None:
        worker_count = min(worker_count, max_worker_count)
    if worker_count > get_capacity(1):
        requirement = "a GPU and a CPU core" if use_gpu else "a CPU core"
        raise UserError(
            f"cluster.workers={worker_count} can never be placed: each worker needs "
            f"{requirement}, and there is capacity for {get_capacity(1)}. Lower cluster.workers, "
            "or use a larger cluster." + _describe_autoscaling_variable(settings)
        )
    max_cpus_per_worker = 2 if use_gpu else _MAX_THREADS
    cpus_per_worker = max(
        cpus_per_worker
        for cpus_per_worker in range(1, max_cpus_per_worker + 1)
        if get_capacity(cpus_per_worker) >= worker_count
    )
    return WorkerGroupSpec(worker_count, cpus_per_worker, use_gpu)


def _count_default_cpu_workers(nodes: list[Node]) -> int:
    """Return one worker per CPU, up to `_PROCESSES_PER_NODE` on each node."""
    return sum(min(node.cpu_count, _PROCESSES_PER_NODE) for node in nodes)


def _should_use_gpus(settings: ClusterSettings, nodes: list[Node]) -> bool:
    """Resolve `cluster.device` for `nodes`. Raise `UserError` if it needs a GPU and none exists."""
    has_gpus = any(node.gpu_count for node in nodes)
    if settings.device == "gpu" and not has_gpus:
        raise UserError(
            "cluster.device=gpu, but Ray finds no GPU. Use cluster.device=cpu."
            + _describe_autoscaling_variable(settings)
        )
    return has_gpus and settings.device != "cpu"


def _describe_autoscaling_variable(settings: ClusterSettings) -> str:
    """Return a hint to set `AUTOSCALING_VARIABLE`, or an empty string for an embedded Ray."""
    is_remote = settings.resolved_address or (ray.is_initialized() and not is_embedded())
    hint = (
        f" If an autoscaler can add nodes, list their types in the environment variable "
        f"{AUTOSCALING_VARIABLE} on the head node."
    )
    return hint if is_remote else ""


def _compute_worker_capacity(nodes: list[Node], use_gpu: bool, cpus_per_worker: int = 1) -> int:
    """Return how many workers fit on `nodes`. With `use_gpu`, each also needs one GPU."""
    node_limits = [(node.cpu_count // cpus_per_worker, node.gpu_count) for node in nodes]
    return sum(
        min(cpu_limit, gpu_count) if use_gpu else cpu_limit for cpu_limit, gpu_count in node_limits
    )


def _acquire_capacity(
    settings: ClusterSettings, log_info: LogFunction, worker_count: int | None = None
) -> tuple[ClusterSettings, list[Node]]:
    """Wait for nodes, and return `settings` with `workers` clipped to fit, and the nodes."""
    nodes = _acquire_nodes(settings, worker_count or settings.workers or 1, log_info)
    return _clip_workers_to_capacity(settings, nodes, log_info), nodes


def _clip_workers_to_capacity(
    settings: ClusterSettings, nodes: list[Node], log_info: LogFunction
) -> ClusterSettings:
    """Return `settings` with `workers` reduced to what fits on `nodes`, and log any reduction."""
    capacity = _compute_worker_capacity(nodes, _should_use_gpus(settings, nodes))
    if 0 < capacity < (settings.workers or 0):
        log_info(
            f"The cluster has capacity for {capacity} of cluster.workers={settings.workers}. "
            f"Continuing with {capacity}."
        )
        return settings.model_copy(update={"workers": capacity})
    return settings


def _acquire_nodes(
    settings: ClusterSettings,
    worker_count: int,
    log_info: LogFunction,
    can_start_early: Callable[[list[Node]], bool] = lambda expected_nodes: False,
) -> list[Node]:
    """Wait up to `cluster.wait_minutes` for the nodes that `worker_count` workers need.

    Return the nodes that are up, plus those still expected if `can_start_early` ended the wait.
    """
    if node_pool.scale_up_timed_out.is_set():
        worker_count = 1
    initial_nodes = list_alive_nodes()
    addable_nodes = list_addable_nodes()
    nodes_to_request = select_nodes_to_add(settings, worker_count, initial_nodes, addable_nodes)
    if not nodes_to_request:
        return initial_nodes
    expected_nodes = initial_nodes + nodes_to_request
    use_gpu = _should_use_gpus(settings, expected_nodes)
    workers = WorkerGroupSpec(
        min(worker_count, _compute_worker_capacity(expected_nodes, use_gpu)), 1, use_gpu
    )
    timeout_setting = f"cluster.wait_minutes={settings.wait_minutes:g}"
    node_count = len(nodes_to_request)
    message = f"Waiting for the autoscaler to add {node_count} node{'s' * (node_count > 1)}"
    if node_pool.wait_for_scale_up(
        workers.bundles,
        lambda: workers.can_fit_on(list_alive_nodes()) or can_start_early(expected_nodes),
        60 * settings.wait_minutes,
        partial(log_info, f"{message} ({timeout_setting})"),
    ):
        return nodes if workers.can_fit_on(nodes := list_alive_nodes()) else expected_nodes
    problem = (
        f"The autoscaler did not add the nodes for {workers} within {timeout_setting}. "
        "`ray status` on the head node shows the cause, such as a quota or a zone without capacity."
    )
    if not _compute_worker_capacity(nodes := list_alive_nodes(), use_gpu):
        alternative = ", or set cluster.device=cpu" * use_gpu
        raise JobError(f"{problem} Fix that, or raise cluster.wait_minutes{alternative}.")
    log_info(f"{problem} Continuing with the nodes that are up.")
    return nodes
