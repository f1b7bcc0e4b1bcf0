"""The fork server of one raylet. Its standard input is the listening socket."""

import atexit
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import sys

POLL_INTERVAL_SECONDS = 1
PRELOADED_MODULES = (
    "ray.data",
    "ray.train.torch",
    "ray.tune",
    "scipy.optimize",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # ZeRO imports it, and it imports the compiler
    "tensorboardX",
)


def preload_modules():
    os.environ["DS_ACCELERATOR"] = "cpu"
    gc.disable()
    for module_name in PRELOADED_MODULES:
        importlib.import_module(module_name)
    gc.freeze()  # a worker's collections would otherwise copy every page of these objects
    gc.enable()


def fork_on_connection(raylet_pid):
    """Fork for each connection, and return it in the child. The parent exits with the raylet."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # makes Linux reap the workers
    with socket.socket(fileno=os.dup(0)) as listener, open(os.devnull) as null_file:
        os.dup2(null_file.fileno(), 0)
        listener.settimeout(POLL_INTERVAL_SECONDS)
        while os.path.exists(f"/proc/{raylet_pid}"):
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                continue
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    os._exit(0)


def run_worker(connection):
    """Take over the state of the process that sent the request, and run its script."""
    with connection.makefile("rb") as stream:
        arguments, environment, module_paths, working_directory, process_group = pickle.load(stream)
    # The connection stays open until the worker exits, also if `setup_worker.py` calls `exec`.
    os.set_inheritable(connection.detach(), True)
    os.setpgid(0, process_group)  # the raylet kills a worker's whole group
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.path[:] = arguments, [os.path.dirname(arguments[0]), *module_paths]
    # Equal random states in all workers would hide a missing seed.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    # This handler runs last. It skips the interpreter's finalization, in which triton would report
    # its frozen objects as leaks. Ray does not read a worker's exit code.
    atexit.register(os._exit, 0)
    preload_modules()
    run_worker(fork_on_connection(raylet_pid=int(sys.argv[1])))
