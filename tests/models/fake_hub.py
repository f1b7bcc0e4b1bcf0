"""A loopback server with the few routes of the Hugging Face hub that downloads use."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

REPOSITORY = "example-owner/model"
TOKEN = "hf_example"
_ROUTE_PATTERN = re.compile(
    rf"(?:/api/models)?/{REPOSITORY}"
    r"(?:/(?P<action>resolve|revision|tree)/(?P<revision>[^/]+)/?(?P<file_name>.*))?"
)


def compute_hash(value):
    return hashlib.sha1(value if isinstance(value, bytes) else str(value).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self._build_response()
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *args):
        pass

    def _build_response(self):
        route = _ROUTE_PATTERN.fullmatch(urlsplit(self.path).path)
        if not route or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, {}
        if not (directory := self.server.revisions.get(unquote(route["revision"] or "main"))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        files = {path.name: path.read_bytes() for path in directory.iterdir()}
        headers = {"X-Repo-Commit": compute_hash(directory)}
        if route["action"] in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, {"id": REPOSITORY, "sha": compute_hash(directory), "siblings": siblings}
        if route["action"] == "tree" and not route["file_name"]:
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": compute_hash(content)}
                for name, content in files.items()
            ]
            return 200, {}, entries
        if (content := files.get(route["file_name"])) is None:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, {}
        return 200, headers | {"ETag": compute_hash(content)}, content


@contextmanager
def serve_private_repository(revisions, cache_directory):
    """Serve a directory for each revision. Meanwhile, this process resolves no other host."""
    resolve_host, other_hosts = socket.getaddrinfo, []

    def resolve_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            other_hosts.append(host)
            raise socket.gaierror(f"The test may not contact {host}.")
        return resolve_host(host, *args, **kwargs)

    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.revisions = revisions | {compute_hash(path): path for path in revisions.values()}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", resolve_loopback)
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(hf_api.api, "endpoint", endpoint)
        patch.setattr("transformers.utils.hub._hf_api", None)  # a cached client with its endpoint
        patch.setenv("HF_TOKEN", TOKEN)
        try:
            yield
        finally:
            server.shutdown()
    assert not other_hosts
