"""Hands a starting Ray worker to its raylet's fork server. Other Python processes are unaffected.

Python imports this module on start-up. After an exception here, it prints the error and starts the
worker normally.
"""

import fcntl
import os
import pickle
import socket
import subprocess
import sys

WORKER_SCRIPTS = ("/setup_worker.py", "/default_worker.py")


def start_server(socket_path, raylet_option):
    """Start the server on `socket_path`, which queues connections during the server's imports."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path)
        listener.listen(socket.SOMAXCONN)
        script = os.path.join(os.path.dirname(__file__), "server.py")
        # An embedded Ray finds the processes to stop by `raylet_option`.
        arguments = [sys.executable, script, str(os.getppid()), raylet_option]
        subprocess.Popen(arguments, stdin=listener, process_group=0)


def run_forked_worker(arguments):
    """Run the script and options in `arguments` in a fork of the server, and exit when it does."""
    raylet_option = next(option for option in arguments if option.startswith("--raylet-name="))
    socket_path = os.path.join(os.path.dirname(raylet_option.partition("=")[2]), "fork")
    with open(f"{socket_path}.lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not os.path.exists(socket_path):
            start_server(socket_path, raylet_option)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path)
        request = arguments, dict(os.environ), sys.path, os.getcwd(), os.getpgrp()
        connection.sendall(pickle.dumps(request))
        connection.recv(1)  # returns when the worker has exited
    os._exit(0)


if len(sys.orig_argv) > 1 and sys.orig_argv[1].endswith(WORKER_SCRIPTS):
    run_forked_worker(sys.orig_argv[1:])
