import os
import socket
import subprocess
import sys
from pathlib import Path


def run_together(*argument_lists):
    script, environment = Path(__file__).with_name("on_devices.py"), os.environ | {"JAX_PLATFORMS": "cpu"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment}
    processes = [
        subprocess.Popen([sys.executable, script, *map(str, own)], **options) for own in argument_lists
    ]
    try:
        return [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_four_devices_agree_with_one():
    (output,) = run_together([4])
    assert "agreed on 4 devices" in output, output


def test_two_processes_agree_with_one_device():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for output in run_together([2, port, 0], [2, port, 1]):
        assert "agreed on 4 devices" in output, output
