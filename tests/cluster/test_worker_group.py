import os

import ray
import torch.distributed as dist

from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.cluster.worker_group import PersistentWorkerGroup


def create_gather_handler(device):
    def gather_from_ranks(word):
        results = [None, None]
        dist.all_gather_object(results, (word, os.getpid()))
        return results

    return gather_from_ranks


def test_worker_group_reuses_processes_and_shuts_down_when_idle(shared_ray, tmp_path):
    worker_group = PersistentWorkerGroup(
        create_gather_handler,
        WorkerGroupSpec(2, 1, False),
        tmp_path / "scratch",
        idle_timeout_seconds=2,
    )
    results = [worker_group.try_acquire() and worker_group(word) for word in "abc"]
    pids = [pid for _, pid in results[0]]
    assert len(set(pids)) == 2
    assert results == [[(word, pid) for pid in pids] for word in "abc"]
    two_cpu_task = ray.remote(num_cpus=2)(lambda: "placed").remote()
    assert ray.get(two_cpu_task, timeout=60) == "placed" and not worker_group.try_acquire()
