"""pyarrow's S3, GCS and Azure clients against a loopback server that fails every request."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pyarrow import fs

from raysuite import UserError
from raysuite.cluster.retry import is_retryable_error
from raysuite.storage import filesystem as remote
from raysuite.storage.filesystem import parse_location, try_remove_directory

IS_RETRYABLE = {403: False, 408: True, 429: True, 500: True, 502: True, 503: True, 504: True}


class StatusHandler(BaseHTTPRequestHandler):
    def send_status(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.send_header("x-ms-retry-after-ms", "1")  # replaces Azure's backoff
        self.end_headers()

    do_GET = do_HEAD = do_POST = do_PUT = send_status

    def log_message(self, *args):
        pass


@contextmanager
def connect_to_failing_server(scheme, status_code):
    with ThreadingHTTPServer(("127.0.0.1", 0), StatusHandler) as server:
        server.status = status_code
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield create_filesystem(scheme, f"127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


def create_filesystem(scheme, endpoint):
    options = {"anonymous": True, "scheme": "http", "endpoint_override": endpoint}
    if scheme == "s3":
        single_attempt = fs.AwsStandardS3RetryStrategy(max_attempts=1)
        return fs.S3FileSystem(region="us-east-1", retry_strategy=single_attempt, **options)
    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=0.2), **options)
    return fs.AzureFileSystem(
        "account",
        account_key="YQ==",
        blob_storage_authority=endpoint,
        dfs_storage_authority=endpoint,
        blob_storage_scheme="http",
        dfs_storage_scheme="http",
    )


@pytest.fixture(autouse=True)
def disable_instance_metadata(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.mark.parametrize("scheme", ["s3", "gs", "abfs"])
def test_throttling_and_server_errors_are_retryable_but_access_denied_is_not(scheme):
    def classify_error(case):
        status_code, method_name = case
        with (
            connect_to_failing_server(scheme, status_code) as filesystem,
            pytest.raises(OSError) as error_info,
        ):
            getattr(filesystem, method_name)("bucket/key")
        return is_retryable_error(error_info.value)

    methods = "get_file_info", "open_input_file", "open_output_stream"
    expected = {
        (status_code, method_name): is_retryable
        for status_code, is_retryable in IS_RETRYABLE.items()
        for method_name in methods
    }
    with ThreadPoolExecutor(len(expected)) as pool:  # the GCS client sleeps before it gives up
        assert dict(zip(expected, pool.map(classify_error, expected), strict=True)) == expected


@pytest.mark.parametrize(("status_code", "advice"), [(503, "unavailable"), (403, "credentials")])
def test_failed_head_request_raises_advice_and_is_ignored_by_cleanup(
    monkeypatch, status_code, advice
):
    with connect_to_failing_server("s3", status_code) as filesystem:
        monkeypatch.setattr(remote, "_connect_filesystem", lambda *_: (filesystem, "bucket"))
        with pytest.raises(UserError, match=advice) as error_info:
            parse_location("s3://bucket/key").exists()
        assert is_retryable_error(error_info.value) == IS_RETRYABLE[status_code]
        try_remove_directory(parse_location("s3://bucket/key"))
