"""Simulated machines made of Linux namespaces, in an isolated network.

Each has its own processes and its own disk. All disks are mounted at the same path, as on real
machines, so a file written on one machine is missing on the others.
"""

import os
import pickle
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

BIN_DIRECTORY = Path(sys.executable).parent
# As PID 1 of its machine, this shell also reaps zombie processes.
_INIT_SCRIPT = "touch {ready}; while :; do sleep 1000; done"
_RPC_SERVER_SCRIPT = """
import pickle, sys
while True:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        answer = function(*arguments)
    except Exception as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
"""


def can_create_machines():
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return (
        has_tools
        and subprocess.run(["unshare", "-nmpf", "true"], capture_output=True).returncode == 0
    )


def wait_until(condition, timeout_seconds=120, poll_interval_seconds=0.1):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_seconds} s for {condition}"
        time.sleep(poll_interval_seconds)
    return result


class Network:
    """A loopback-only network namespace. With `is_bridged`, machines connect through a bridge."""

    def __init__(self, root, is_bridged):
        self.root, self.is_bridged, self.machine_count = root, is_bridged, 0
        (root / "disk").mkdir()
        script = f"ip link set lo up && touch {root}/ready && exec cat"
        self._namespace_process = subprocess.Popen(
            ["unshare", "-n", "sh", "-c", script], stdin=subprocess.PIPE
        )
        wait_until((root / "ready").exists)
        self.nsenter_command = ["nsenter", "-t", str(self._namespace_process.pid), "-n"]
        if is_bridged:
            self.run_shell("ip link add switch type bridge && ip link set switch up")

    def run_shell(self, script):
        subprocess.run([*self.nsenter_command, "sh", "-c", script], check=True)

    def close(self):
        self._namespace_process.kill()
        self._namespace_process.communicate()


class Machine:
    def __init__(self, network, name, environment):
        network.machine_count += 1
        machine_number, self.mount_point = network.machine_count, network.root / "disk"
        # The machine's disk, as seen from outside its mount namespace.
        self.host_directory = network.root / f"{name}-{machine_number}"
        for directory_name in ("home", "tmp", "work"):
            (self.host_directory / directory_name).mkdir(parents=True)
        # With this file, Ray does not probe cloud metadata addresses.
        (self.host_directory / "home/ray_bootstrap_config.yaml").write_text("{}")
        script = f"mount --bind {self.host_directory} {self.mount_point} && " + _INIT_SCRIPT.format(
            ready=self.mount_point / "up"
        )
        flags = ["-mpf", "--mount-proc", "--kill-child", *["-n"] * network.is_bridged]
        setpriv_command = ["setpriv", "--pdeathsig", "KILL"]  # so that it cannot outlive the tests
        self._namespace_process = psutil.Popen(
            [*network.nsenter_command, *setpriv_command, "unshare", *flags, "sh", "-c", script]
        )
        wait_until((self.host_directory / "up").exists)
        (self._init_process,) = self._namespace_process.children()
        self._pid_namespace = os.readlink(f"/proc/{self._init_process.pid}/ns/pid")
        self._rpc_server = None
        self.address = (
            f"10.77.0.{machine_number}" if network.is_bridged else f"127.0.0.{machine_number + 1}"
        )
        self.environment = environment | {
            "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
            "HOME": f"{self.mount_point}/home",
            "TMPDIR": f"{self.mount_point}/tmp",
            "RAY_TMPDIR": str(self.mount_point),
        }
        if network.is_bridged:
            bridge_port = f"port{machine_number}"
            network.run_shell(
                f"ip link add {bridge_port} master switch up type veth "
                f"peer eth0 netns {self._init_process.pid}"
            )
            link_up_script = "ip link set lo up && ip link set eth0 up"
            self.run_command(
                "sh",
                "-c",
                f"{link_up_script} && ip addr add {self.address}/24 dev eth0",
                check=True,
            )

    def run_command(self, *args, extra_environment=None, **options):
        environment = self.environment | (extra_environment or {})
        return subprocess.run(
            self._wrap_in_nsenter(args), env=environment, capture_output=True, text=True, **options
        )

    def start_process(self, *args, extra_environment=None, **options):
        with (self.host_directory / "output").open("a") as log_file:
            streams = {"stdout": log_file, "stderr": log_file} | options
            environment = self.environment | (extra_environment or {})
            return subprocess.Popen(self._wrap_in_nsenter(args), env=environment, **streams)

    def run_function(self, function, *arguments):
        """Call `function(*arguments)` on this machine, and return its result."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._rpc_server = self._rpc_server or self.start_process(
            "python", "-c", _RPC_SERVER_SCRIPT, **pipes
        )
        pickle.dump((function, arguments), self._rpc_server.stdin)
        self._rpc_server.stdin.flush()
        if isinstance(result := pickle.load(self._rpc_server.stdout), Exception):
            raise result
        return result

    def find_processes(self, *patterns):
        """Return this machine's processes whose command line contains any of `patterns`."""
        matches = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_in_namespace = os.readlink(f"/proc/{process.pid}/ns/pid") == self._pid_namespace
                if is_in_namespace and any(
                    pattern in " ".join(process.cmdline()) for pattern in patterns
                ):
                    matches.append(process)
        return matches

    def shut_down(self):
        """Kill the machine's PID 1, which makes Linux kill every process in its namespace."""
        with suppress(psutil.NoSuchProcess):
            self._init_process.kill()
        self._namespace_process.wait()

    def _wrap_in_nsenter(self, args):
        nsenter_command = ["nsenter", "-t", str(self._init_process.pid), "-m", "-p", "-n"]
        return [*nsenter_command, "env", "-C", f"{self.mount_point}/work", *map(str, args)]
