"""The capture of Ray's output in a command's log."""

import logging

from raysuite.cluster.session import _capture_output


def test_output_capture_accepts_ray_handler_with_closed_stream(tmp_path, monkeypatch):
    with (tmp_path / "redirected").open("w") as redirected_stderr:
        handler = logging.StreamHandler(redirected_stderr)
    monkeypatch.setattr(logger := logging.getLogger("ray.closed_stream"), "handlers", [handler])
    with (log_path := tmp_path / "ray.log").open("w") as log_file, _capture_output(log_file):
        logger.error("captured message")
    assert "captured message" in log_path.read_text()
    assert handler.stream is redirected_stderr
