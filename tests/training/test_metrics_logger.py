import time
from contextlib import closing
from types import SimpleNamespace

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raysuite.storage.filesystem import copy_path, parse_location
from raysuite.training.job import RunDirectory, TrainingState
from raysuite.training.metrics_logger import MetricsLogger


def test_metrics_logger_keeps_events_when_resumed_within_one_second(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)
    job = SimpleNamespace(directory=RunDirectory(tmp_path))
    for checkpoint_step, last_step in [(0, 3), (2, 4)]:
        state = TrainingState(step=checkpoint_step)
        with closing(MetricsLogger(job, state, is_writer=True)) as metrics_logger:
            while state.step < last_step:
                state.step += 1
                metrics_logger.log_scalars("train", {"step": state.step, "loss": 1.0})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4]


def test_metrics_logger_flush_uploads_all_events_to_uri(tmp_path):
    job = SimpleNamespace(directory=RunDirectory(parse_location("mock:///metrics-logger")))
    state = TrainingState()
    with closing(MetricsLogger(job, state, is_writer=True)) as metrics_logger:
        while state.step < 4:
            state.step += 1
            metrics_logger.log_scalars("dev", {"step": state.step, "loss": 1.0})
            metrics_logger.flush()
    copy_path(job.directory.events, tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("dev/loss")] == [1, 2, 3, 4]
