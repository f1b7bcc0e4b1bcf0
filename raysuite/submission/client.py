"""A client for Ray's Jobs API, with authentication, version checks and descriptive errors."""

import json
import os
import platform
import shlex
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from raysuite.cluster.ray_internals import silence_upload_logs
from raysuite.cluster.ray_runtime import override_environment
from raysuite.errors import JobError, UserError
from raysuite.results.environment import JobResult
from raysuite.storage.filesystem import reject_credentials

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LISTED_METADATA_KEY = "raysuite"
_POLL_INTERVAL_SECONDS = 0.5
_RECONNECT_TIMEOUT_SECONDS = 60
# The script imports neither raysuite nor Ray, and must run on any Python version of a cluster.
VERSION_SCRIPT = (
    "import json, platform; from importlib.metadata import version; "
    "print(json.dumps({'Python': platform.python_version(), 'Ray': version('ray')}))"
)


class JobClient:
    """Submits, follows and stops jobs through the Ray dashboard at `address`."""

    def __init__(self, address: str) -> None:
        reject_credentials(address)
        if not address.startswith(("http://", "https://")):
            raise UserError(f"--address {address}: give the dashboard's URL, as http://HOST:8265.")
        silence_upload_logs()
        self._address, token = address, os.environ.get("RAY_AUTH_TOKEN", "").strip()
        # Ray lets its environment variables override the `address` argument.
        with override_environment({"RAY_API_SERVER_ADDRESS": address}), self._handle_api_errors():
            headers = {"Authorization": f"Bearer {token}"} if token else None
            self._client = JobSubmissionClient(address, headers=headers)

    def submit_module(
        self,
        module: str,
        args: list[str],
        working_directory: Path | None = None,
        is_listed: bool = True,
    ) -> str:
        """Submit `python -m module args` with this machine's raysuite, and return the job id.

        No environment variables are sent, because Ray shows them to every user of the cluster.
        `list_jobs` omits the job unless `is_listed` is true.
        """
        runtime_env: dict[str, Any] = {
            "py_modules": [str(_PACKAGE_DIRECTORY)],
            "excludes": ["__pycache__"],
        }
        if working_directory and any(working_directory.iterdir()):
            runtime_env["working_dir"] = str(working_directory)
        return self._submit_job(["-m", module, *args], args[0] if is_listed else None, runtime_env)

    def run_script(self, source: str) -> JobResult:
        """Run Python `source` on the head, without raysuite, and return what `follow_job` does."""
        return self.follow_job(self._submit_job(["-c", source]), lambda _: None)

    def follow_job(self, job_id: str, print_line: Callable[[str], None]) -> JobResult:
        """Pass each complete log line to `print_line` until the job ends, then return its details.

        The `result` key holds the JSON object that the job printed for `--json`, or None.
        """
        printed_line_count, last_contact_time = 0, time.monotonic()
        while True:
            try:
                details = self.get_job_details(job_id)
                with self._handle_api_errors():
                    log = self._client.get_job_logs(job_id)
                last_contact_time = time.monotonic()
            except JobError:
                if time.monotonic() - last_contact_time > _RECONNECT_TIMEOUT_SECONDS:
                    raise
            else:
                has_ended = details["exit_code"] is not None
                lines = log[: None if has_ended else log.rfind("\n") + 1].splitlines()
                for line in lines[printed_line_count:]:
                    print_line(line)
                printed_line_count = max(printed_line_count, len(lines))
                if has_ended:
                    return details | {"result": _parse_last_json_object(lines)}
            time.sleep(_POLL_INTERVAL_SECONDS)

    def get_job_details(self, job_id: str) -> JobResult:
        with self._handle_api_errors(job_id):
            return _describe_job(self._client.get_job_info(job_id))

    def list_jobs(self) -> list[JobResult]:
        """Return the details of the listed raysuite jobs, oldest first."""
        with self._handle_api_errors():
            jobs = [
                job
                for job in self._client.list_jobs()
                if _LISTED_METADATA_KEY in (job.metadata or {})
            ]
        return [_describe_job(job) for job in sorted(jobs, key=lambda job: job.start_time or 0)]

    def stop_job(self, job_id: str) -> None:
        """Ask Ray to stop the job. Raise `UserError` if `job_id` does not exist."""
        self.get_job_details(job_id)
        with self._handle_api_errors():
            self._client.stop_job(job_id)

    def _submit_job(
        self,
        python_args: list[str],
        listed_name: str | None = None,
        runtime_env: dict[str, Any] | None = None,
    ) -> str:
        """Submit `python python_args` and return the job id.

        Without `listed_name`, it is unlisted.
        """
        with self._handle_api_errors():
            return self._client.submit_job(
                entrypoint=shlex.join(["python", *python_args]),
                submission_id=f"{listed_name or 'probe'}-{uuid.uuid4().hex[:8]}",
                runtime_env=runtime_env,
                metadata={_LISTED_METADATA_KEY: "listed"} if listed_name else None,
            )

    @contextmanager
    def _handle_api_errors(self, job_id: str | None = None) -> Iterator[None]:
        """Convert Jobs API exceptions to a `UserError` or a `JobError` that names the address."""
        try:
            yield
        except AuthenticationError:
            raise UserError(
                f"The cluster at {self._address} requires its authentication token. "
                "Set RAY_AUTH_TOKEN, or store the token in ~/.ray/auth_token."
            ) from None
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            if job_id and "status code 404" in str(error):
                raise UserError(f"There is no job {job_id} at {self._address}.") from None
            error_type = JobError if hasattr(self, "_client") else UserError
            raise error_type(
                f"Ray's Jobs API at {self._address} returned no valid response "
                f"({str(error)[:300]}). Check the address, and any tunnel to it."
            ) from None


def _describe_job(job: Any) -> JobResult:
    """Convert Ray's job details to a dictionary. `exit_code` is None until the job ends."""
    status, driver_exit_code = job.status.value.lower(), job.driver_exit_code
    # A negative exit code is a signal number, which shells report as 128 plus that number.
    failure_exit_code = (
        128 - driver_exit_code
        if driver_exit_code and driver_exit_code < 0
        else driver_exit_code or 1
    )
    return {
        "job": job.submission_id,
        "status": status,
        "exit_code": {"succeeded": 0, "stopped": 130, "failed": failure_exit_code}.get(status),
        "command": job.entrypoint.removeprefix("python -m "),
        "started": datetime.fromtimestamp(job.start_time / 1000, UTC).isoformat(timespec="seconds"),
        "message": job.message,
    }


def _parse_last_json_object(lines: list[str]) -> Any:
    """Return the last of `lines` that parses as a JSON object, or None."""
    for line in reversed(lines):
        if line.startswith('{"'):
            with suppress(ValueError):
                return json.loads(line)
    return None


def require_matching_versions(job_client: JobClient) -> None:
    """Raise `UserError` if the head node's Python or Ray minor version differs from the local one.

    Ray itself rejects nodes whose versions differ from the head's.
    """
    job = job_client.run_script(VERSION_SCRIPT)
    if job["result"] is None:
        raise JobError(
            f"Cannot read the cluster's Python and Ray versions: {job['message']} The `python` on "
            "the PATH of every node must have Ray and raysuite's other dependencies."
        )
    compare_versions(job["result"])


def compare_versions(cluster_versions: dict[str, str]) -> None:
    """Raise `UserError` if a minor version differs. A job runs this machine's source code."""
    local_versions = {"Python": platform.python_version(), "Ray": version("ray")}
    required_versions = _format_minor_versions(local_versions)
    if _format_minor_versions(cluster_versions) != required_versions:
        raise UserError(
            f"The cluster has Python {cluster_versions['Python']} and Ray "
            f"{cluster_versions['Ray']}, but this machine's raysuite, which the job would run, "
            f"needs {required_versions}. Start the cluster from an image with those versions."
        )


def _format_minor_versions(versions: dict[str, str]) -> str:
    """Format `versions` without patch numbers, as in "Python 3.14 and Ray 2.61"."""
    return " and ".join(
        f"{name} {'.'.join(full_version.split('.')[:2])}" for name, full_version in versions.items()
    )
