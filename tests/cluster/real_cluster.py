"""A Ray head, two worker nodes, an S3 server and a client, each on its own simulated machine."""

import json
import os
import secrets
import socket
from contextlib import suppress

from pyarrow.fs import S3FileSystem

from raysuite.storage.filesystem import copy_path, list_file_stats, parse_location
from tests.cluster.machines import Machine, Network, wait_until
from tests.commands import CPU_SHARING_ENVIRONMENT

CORPUS_ROW_COUNT = 12_000
BUCKET = "s3://bucket"
_STORE_START_ATTEMPTS = 5
_MAX_IDLE_CPU_PERCENT = 25
_FAST_HEALTH_CHECK_ENVIRONMENT = {  # to detect a dead node quickly
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "4",
    "RAY_enable_metrics_collection": "0",
}


class RealCluster:
    def __init__(self, root, is_bridged, python_path):
        self.secrets = {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "AWS_ACCESS_KEY_ID": secrets.token_hex(10),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
        }
        self._environment = (
            self.secrets
            | _FAST_HEALTH_CHECK_ENVIRONMENT
            | CPU_SHARING_ENVIRONMENT
            | {
                "RAY_AUTH_MODE": "token",
                "RAY_USAGE_STATS_ENABLED": "0",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_REGION": "us-east-1",
                "HF_HUB_OFFLINE": "1",
                "PYTHONPATH": python_path,
            }
        )
        self._network, self.machines, self.nodes = Network(root, is_bridged), [], []

    def start(self):
        store = self._create_machine("store")
        self._environment["AWS_ENDPOINT_URL"] = f"http://{store.address}:8333"
        self.head, self.client = self._create_machine("head"), self._create_machine("laptop")
        del self.client.environment["RAY_AUTH_MODE"]  # a user has only the token
        self._start_store(store)
        self.address = f"http://{self.head.address}:8265"
        dashboard_option = f"--dashboard-host={self.head.address}"
        self._start_ray(self.head, "--head", "--port=6379", "--num-cpus=0", dashboard_option)
        self.add_node()
        self.add_node()

    def add_node(self):
        node = self._create_machine("node")
        self._start_ray(node, f"--address={self.head.address}:6379", "--num-cpus=1")
        self.nodes.append(node)

    def kill_node(self, node):
        node.shut_down()
        self.nodes.remove(node)

    def close(self):
        for machine in self.machines:
            machine.shut_down()
        self._network.close()

    def run_cli(self, command, *args, **options):
        """Run a raysuite job command against the cluster from the client machine."""
        return self.client.run_command(
            "raysuite", command, f"--address={self.address}", *args, **options
        )

    def run_cli_json(self, command, *args):
        process = self.run_cli(command, "--json", *args)
        assert process.stdout, process.stderr
        return json.loads(process.stdout) | {"log": process.stderr}

    def run_job(self, *args):
        """Submit a command, assert that it succeeds, and return its JSON result plus its `log`."""
        outcome = self.run_cli_json("submit", "--", *args, "--json")
        assert outcome.get("exit_code") == 0, outcome["log"]
        return outcome["result"] | {"log": outcome["log"]}

    def copy_files(self, source, target):
        self.client.run_function(copy_path, parse_location(source), parse_location(target))
        return target

    def list_files(self, uri):
        return self.client.run_function(list_file_stats, parse_location(uri))

    def _create_machine(self, name):
        self.machines.append(machine := Machine(self._network, name, self._environment))
        return machine

    def _start_store(self, machine):
        """Start the SeaweedFS S3 server, and restart it until it is idle.

        SeaweedFS 4.18 has a race at startup, likeliest under load, after which it spins forever. It
        therefore starts before Ray.
        """
        for attempt in range(_STORE_START_ATTEMPTS):
            (machine.host_directory / f"work/{attempt}").mkdir()
            launcher = machine.start_process(
                *("weed", "server", "-s3", f"-dir={attempt}", "-master.telemetry=false"),
                *(f"-ip={machine.address}", f"-ip.bind={machine.address}"),
                *("-master.volumeSizeLimitMB=256", "-volume.max=100"),
            )
            wait_until(self._try_create_bucket)
            (server,) = machine.find_processes("weed server")
            if server.cpu_percent(interval=1) < _MAX_IDLE_CPU_PERCENT:
                return
            server.kill()
            launcher.wait()
        raise AssertionError(f"SeaweedFS was busy after each of {_STORE_START_ATTEMPTS} starts")

    def _start_ray(self, machine, *options):
        first_port = 20_000 + 1000 * len(self.machines)  # on loopback, ports may be shared
        machine.start_process(
            *("ray", "start", *options, f"--node-ip-address={machine.address}"),
            *(f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 999}"),
            *("--dashboard-agent-listen-port=0", f"--object-store-memory={10**9}"),
        ).wait()
        assert "Ray runtime started" in (
            output := (machine.host_directory / "output").read_text()
        ), output

    def _try_create_bucket(self):
        with suppress(OSError):
            self.client.run_function(create_bucket)
            return True


def create_bucket():
    host, port = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://").split(":")
    socket.create_connection((host, int(port))).close()
    filesystem = S3FileSystem(endpoint_override=f"http://{host}:{port}", allow_bucket_creation=True)
    filesystem.create_dir(BUCKET.removeprefix("s3://"))
    # SeaweedFS creates buckets before its volume server can store data.
    with filesystem.open_output_stream(marker := f"{BUCKET.removeprefix('s3://')}/ready") as stream:
        stream.write(b"ready")
    filesystem.delete_file(marker)
