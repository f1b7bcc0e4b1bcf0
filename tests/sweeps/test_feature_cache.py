import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raysuite.storage.atomic import write_text
from raysuite.sweeps.preparation import FeatureCache, build_shared_files
from raysuite.sweeps.trial_store import SweepDirectory


def test_build_shared_files_writes_each_file_once_across_workers(tmp_path):
    writes = []

    def run_worker(worker):
        def write_file(item, path):
            time.sleep(0.02)
            writes.append((item, worker))
            write_text(path, item)

        return [
            path.read_text()
            for path in build_shared_files(tmp_path, ".txt", lambda: "abcdefgh", write_file)
        ]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run_worker, range(3))) == [list("abcdefgh")] * 3
    assert sorted(item for item, _ in writes) == list("abcdefgh")
    assert len({worker for _, worker in writes}) > 1


def test_build_shared_files_completes_files_of_failed_worker(tmp_path):
    with pytest.raises(ZeroDivisionError):
        build_shared_files(
            tmp_path, "", lambda: [2, 0], lambda n, path: write_text(path, str(2 / n))
        )
    paths = build_shared_files(
        tmp_path, "", lambda: [2, 0], lambda n, path: write_text(path, "new")
    )
    assert [path.read_text() for path in paths] == ["1.0", "new"]


def test_feature_cache_evicts_states_released_after_new_entry_was_pinned(tmp_path):
    sweep_directory, messages = SweepDirectory(tmp_path), []
    feature_cache = FeatureCache(sweep_directory, 2e-6, messages.append)
    old_entry = sweep_directory.states_directory / "old"
    feature_cache.pin_states(0, "old", 1000)
    write_text(old_entry / "0.safetensors", "x" * 1000)
    feature_cache.pin_states(1, "new", 1000)
    feature_cache.release_trial(0)
    feature_cache.pin_states(2, "small", 10)
    assert old_entry.exists() and not messages
    feature_cache.pin_states(3, "new", 1000)
    assert not old_entry.exists()
    for trial_number in (4, 5):
        feature_cache.pin_states(trial_number, "huge", 5000)
    assert len(messages) == 1 and "sweep.cache_gb" in messages[0]


def test_feature_cache_evicts_least_recently_used_tokens(tmp_path):
    feature_cache = FeatureCache(SweepDirectory(tmp_path), None, print)
    for trial_number in range(30):
        feature_cache.pin_tokens(trial_number, str(trial_number))
        (tmp_path / f"work/tokens/{trial_number}").mkdir(parents=True)
        feature_cache.release_trial(trial_number or None)
    assert sorted(int(entry.name) for entry in tmp_path.glob("work/tokens/*")) == [
        0,
        *range(21, 30),
    ]
