"""A short job that reports which of the submitting machine's paths the cluster can access."""

import glob
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from raysuite.storage.filesystem import list_file_stats
from raysuite.storage.fingerprints import hash_repr


def compute_path_fingerprint(path: str) -> str | None:
    """Hash the names, sizes and modification times of the files in a path or glob.

    Machines that see the same files get the same hash. Return None if nothing matches.
    """
    path = os.path.expanduser(path)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    files = [
        (match, name, file_stat.size, file_stat.mtime_ns // 10**9)
        for match in matches
        for name, file_stat in list_file_stats(Path(match)).items()
    ]
    return hash_repr(files) if matches else None


def probe_paths(paths: list[str], output_path: str | None) -> dict[str, Any]:
    """Report how the cluster's nodes see `paths` and `output_path`.

    In the result, `paths` maps each path to its distinct fingerprints across nodes. `is_shared` is
    whether the nearest existing parent of `output_path` is writable and shared. `awaits_nodes` is
    whether the autoscaler has yet to start the first node with CPUs.
    """
    from raysuite.cluster.node_pool import list_addable_nodes, list_alive_nodes, run_on_every_node
    from raysuite.cluster.session import connect_to_ray
    from raysuite.config.schema import ClusterSettings

    with connect_to_ray(ClusterSettings()):
        node_fingerprints = run_on_every_node(
            lambda: list(map(compute_path_fingerprint, paths))
        ).values()
        path_fingerprints = {
            path: list(set(fingerprints))
            for path, *fingerprints in zip(paths, *node_fingerprints, strict=True)
        }
        existing_parent = output_path and next(
            filter(Path.exists, Path(output_path).expanduser().parents)
        )
        is_shared = False
        if existing_parent and os.access(existing_parent, os.W_OK):
            with tempfile.NamedTemporaryFile(dir=existing_parent, prefix=".raysuite-") as marker:
                is_shared = all(run_on_every_node(partial(os.path.exists, marker.name)).values())
        is_awaiting_nodes = bool(list_addable_nodes()) and not any(
            node.cpu_count for node in list_alive_nodes()
        )
    return {"paths": path_fingerprints, "is_shared": is_shared, "awaits_nodes": is_awaiting_nodes}


if __name__ == "__main__":
    print(json.dumps(probe_paths(*json.loads(sys.argv[1]))))
