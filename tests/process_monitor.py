"""Running a command with its own Ray while monitoring its processes and sockets."""

import ipaddress
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from tests.commands import EXECUTABLE_PATH

# Every Python process of the command loads this. It logs and blocks each attempt to reach a
# non-loopback address, so that a regression fails the test without sending a packet.
NETWORK_GUARD_SOURCE = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "", "localhost", "127.0.0.1", "::1"):
        with open(os.environ["TRIPWIRE"], "a") as file:
            print(event, host, sys.argv, file=file)
        raise OSError("not on loopback")

sys.addaudithook(watch)
open(os.environ["TRIPWIRE"], "a").close()
"""


@dataclass
class ProcessMonitor:
    """The output of a command, and the processes and listening addresses observed during it."""

    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    processes: set = field(default_factory=set)
    listening_addresses: set = field(default_factory=set)
    environments: dict = field(default_factory=dict)

    def inspect_process_tree(self, root_process):
        """Record the processes, listening addresses and Ray environments under `root_process`."""
        for process in [root_process, *root_process.children(recursive=True)]:
            with suppress(psutil.Error):
                self.processes.add(process)
                sockets = process.net_connections("inet")
                self.listening_addresses |= {
                    socket.laddr.ip for socket in sockets if socket.status == "LISTEN"
                }
                # A process that is just starting or ending shows an empty environment.
                if process.name() in ("gcs_server", "raylet") and (
                    environment := process.environ()
                ):
                    self.environments.setdefault(process.name(), environment)

    def list_surviving_processes(self):
        _, alive = psutil.wait_procs(self.processes, timeout=1)
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def run_monitored_command(
    arguments, log_directory, environment=None, interrupt_when=None, interrupt_signal=signal.SIGINT
):
    """Run `raysuite` and return its `ProcessMonitor`. Signal it once `interrupt_when()` is true."""
    monitor = ProcessMonitor()
    with (
        (log_directory / "stdout").open("w") as stdout,
        (log_directory / "stderr").open("w") as stderr,
    ):
        process = psutil.Popen(
            [EXECUTABLE_PATH, *map(str, arguments)],
            stdout=stdout,
            stderr=stderr,
            env=os.environ | (environment or {}),
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        while process.poll() is None:
            monitor.inspect_process_tree(process)
            if interrupt_when and interrupt_when():
                os.killpg(process.pid, interrupt_signal)  # as a terminal does
                interrupt_when = None
            time.sleep(0.5)
    finally:
        if process.poll() is None:
            process.kill()
    monitor.exit_code = process.returncode
    monitor.stdout, monitor.stderr = (
        (log_directory / name).read_text() for name in ("stdout", "stderr")
    )
    return monitor


@contextmanager
def record_listening_addresses():
    """Yield a set that collects the addresses on which this process or its descendants listen."""
    monitor, stop_event = ProcessMonitor(), threading.Event()

    def poll_processes():
        while not stop_event.wait(1):
            monitor.inspect_process_tree(psutil.Process())

    threading.Thread(target=poll_processes).start()
    try:
        yield monitor.listening_addresses
    finally:
        stop_event.set()


def is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
