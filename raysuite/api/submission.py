"""The public functions that manage Ray jobs: `submit`, `follow`, `jobs` and `stop`."""

from collections.abc import Sequence

from raysuite.config.loader import PathLike
from raysuite.progress import Progress
from raysuite.results.environment import JobResult, JobsResult
from raysuite.storage.atomic import create_temporary_directory
from raysuite.submission.client import JobClient, require_matching_versions
from raysuite.submission.command import CommandLine
from raysuite.submission.inputs import prepare_job_inputs


def submit(
    command: Sequence[PathLike], *, address: str, detach: bool = False, quiet: bool = False
) -> JobResult:
    """Run a raysuite command line as a job on a Ray cluster.

    The job continues if the calling process exits.

    Args:
        command: The command and its arguments, such as `["audit", MODEL, DATA, "--out", URI]`.
        address: The URL of the Ray dashboard, such as `http://127.0.0.1:8265`.
        detach: Whether to return right after submission, instead of following the job's output
            until it ends.
        quiet: Whether to suppress progress messages and the job's output.

    Returns:
        The dictionary that `follow` returns. With `detach`, it has no `result`, and `exit_code` is
        None while the job has not ended.

    Raises:
        UserError: If `command` or its inputs are invalid, `address` is invalid or unreachable, or
            the cluster's Python or Ray version does not match.
        JobError: If a request to the cluster fails.
    """
    parsed_command, client = CommandLine.parse(list(map(str, command))), JobClient(address)
    require_matching_versions(client)
    with Progress(quiet) as progress, create_temporary_directory() as temporary_directory:
        # A subdirectory keeps the temporary directory's lock file out of the upload.
        (upload_directory := temporary_directory / "job").mkdir()
        packed_command = prepare_job_inputs(
            parsed_command, client, upload_directory, progress.log_info
        )
        job_id = client.submit_module("raysuite", packed_command.to_args(), upload_directory)
        progress.log_info(
            f"Submitted {job_id}. It runs independently; to end it, run `raysuite stop {job_id}`."
        )
        return (
            client.get_job_details(job_id)
            if detach
            else client.follow_job(job_id, progress.log_info)
        )


def follow(job: str, *, address: str, quiet: bool = False) -> JobResult:
    """Print a job's output from its start, and wait until the job ends.

    Args:
        job: The job ID, as `submit` or `jobs` returns it.
        address: The URL of the Ray dashboard, such as `http://127.0.0.1:8265`.
        quiet: Whether to suppress the job's output.

    Returns:
        A dictionary with the `job` ID, `status`, `exit_code`, `command`, `started` time, Ray's
        `message`, and the `result` that the job printed for `--json`, if any. A failed job has a
        nonzero `exit_code` and raises nothing.

    Raises:
        UserError: If `address` is invalid or unreachable, or the job does not exist.
        JobError: If the cluster connection is lost for longer than the reconnection timeout.
    """
    with Progress(quiet) as progress:
        return JobClient(address).follow_job(job, progress.log_info)


def jobs(*, address: str) -> JobsResult:
    """List the jobs that raysuite has submitted to a cluster.

    Args:
        address: The URL of the Ray dashboard, such as `http://127.0.0.1:8265`.

    Returns:
        A dictionary whose `jobs` lists the jobs, oldest first. Each has the keys that `follow`
        returns, except `result`.

    Raises:
        UserError: If `address` is invalid or unreachable.
        JobError: If a request to the cluster fails.
    """
    return {"jobs": JobClient(address).list_jobs()}


def stop(job: str, *, address: str) -> JobResult:
    """Stop a job, and wait until it has ended.

    Submitting the same command again resumes the job's work.

    Args:
        job: The job ID, as `submit` or `jobs` returns it.
        address: The URL of the Ray dashboard, such as `http://127.0.0.1:8265`.

    Returns:
        The dictionary that `follow` returns.

    Raises:
        UserError: If `address` is invalid or unreachable, or the job does not exist.
        JobError: If a request to the cluster fails.
    """
    (client := JobClient(address)).stop_job(job)
    return client.follow_job(job, lambda _: None)
