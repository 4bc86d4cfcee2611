"""The `geep` command, papermill and accelerate, in real kernels and subprocesses."""

import json
import os
import signal
import socket
import subprocess
import sys

import nbformat
import psutil
import pytest
import torch
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from papermill import PapermillExecutionError
from safetensors.torch import load_file

from geep_nb.cli.parameters import list_experiments
from geep_nb.cli.runner import execute_notebook
from geep_nb.config.base import JobConfig
from geep_nb.errors import InputError
from geep_nb.jobs.launch import launch
from geep_nb.jobs.run_directory import open_run
from geep_nb.models.tiny import create_tiny_model


def write_notebook(path, source):
    cells = [new_markdown_cell("# Demo\n\n> A test."), new_code_cell(metadata={"tags": ["parameters"]})]
    metadata = {"kernelspec": {"name": "python3", "display_name": "python3", "language": "python"}}
    nbformat.write(new_notebook(cells=[*cells, new_code_cell(source)], metadata=metadata), path)
    return path


def test_help_imports_no_slow_library():
    code = """
import sys, geep_nb, geep_nb.cli.main as cli
cli.format_usage()
cli.parse_flags("debias", cli.get_config_class("debias"), [])
geep_nb.swap_gender("he")
print(*sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert {"torch", "papermill", "pandas", "fastcore"}.isdisjoint(process.stdout.split())


def test_damaging_run_writes_escaped_reports_and_exits_with_3(tmp_path, jobs_file):
    # The kernel's socket paths would exceed the operating system's limit in this directory.
    long_directory = tmp_path / ("t" * 93)
    long_directory.mkdir()
    flags = ["--method", "sppa", "--learning-rate", "1", "--steps", "4", "--batch-size", "4"]
    command = ["geep", "debias", "--model", create_tiny_model("roberta"), "--professions", jobs_file, *flags]
    environment = os.environ | {"TMPDIR": str(long_directory)}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert process.returncode == 3, process.stderr
    assert "do not use" in process.stderr.splitlines()[-1]
    assert "left" in process.stderr
    assert "Warning" not in process.stderr
    (out,) = (tmp_path / "runs").iterdir()
    results = json.loads((out / "results.json").read_text())
    assert results["decision"] == "do_not_use"
    assert results["verdict"] in process.stdout
    page = (out / "report.html").read_text()
    assert results["verdict"] in page
    assert "<img" in page
    assert "import " not in page
    assert "&lt;b&gt;$x$ {boss}" in page
    assert "<b>$x" not in page + (out / "model/README.md").read_text()
    nbformat.validate(nbformat.read(out / "report.ipynb", 4))


@pytest.mark.parametrize(
    ("source", "expected_class", "expected_message"),
    [
        ("from geep_nb.errors import *\nraise MissingDataError('No: data.')", InputError, "^No: data.$"),
        ("class HubError(PermissionError): pass\nraise HubError(13, 'Denied')", OSError, r"^\[Errno 13\] Denied$"),
        ("{}['bug']", PapermillExecutionError, "KeyError"),
        ("import os\nos._exit(9)", OSError, "kernel was killed"),
    ],
    ids=["input_error_subclass", "os_error_subclass", "bug", "dead_kernel"],
)
def test_kernel_exception_keeps_its_base_class(source, expected_class, expected_message, tmp_path):
    with pytest.raises(expected_class, match=expected_message):
        execute_notebook(write_notebook(tmp_path / "demo.ipynb", source), {})


def test_bare_papermill_rejects_misspelled_parameter(tmp_path):
    command = ["papermill", list_experiments()["debias"], "out.ipynb", "-p", "out", "run", "-p", "stepz", "3"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode != 0
    assert "Did you mean steps?" in process.stderr
    assert "unknown parameter: out" not in process.stderr


BLOCKING_EXPERIMENT = """
import sys, threading
from geep_nb.config.base import JobConfig
from geep_nb.jobs.run_directory import open_run
with open_run("demo", JobConfig(out=out), {}):
    print("locked", file=sys.stderr, flush=True)
    threading.Event().wait()
"""
MAIN_WITH_ONE_NOTEBOOK = """
import pathlib, signal, sys
from geep_nb.cli import parameters
parameters.list_experiments = lambda: {"demo": pathlib.Path(sys.argv[1])}
signal.signal(signal.SIGINT, signal.default_int_handler)
from geep_nb.cli.main import main
main(sys.argv[2:])
"""


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL], ids=lambda value: value.name)
def test_stopped_run_leaves_no_kernel_and_no_lock(stop_signal, tmp_path, monkeypatch):
    notebook_path = write_notebook(tmp_path / "demo.ipynb", BLOCKING_EXPERIMENT)
    config = JobConfig(out=tmp_path / "run")
    command = [sys.executable, "-c", MAIN_WITH_ONE_NOTEBOOK, notebook_path, "demo", "--out", config.out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("locked" in line for line in process.stderr)
            kernels = psutil.Process(process.pid).children()
            with monkeypatch.context() as patch, pytest.raises(InputError, match="Another run is using"):
                patch.setattr("geep_nb.jobs.run_directory.LOCK_TIMEOUT", 0)
                open_run("demo", config, {}).__enter__()
            process.send_signal(stop_signal)
            # The kernel shares the pipe, so this returns only when it has exited too.
            stderr = process.stderr.read()
            process.wait()
        finally:
            process.kill()
    assert len(kernels) == 1
    if stop_signal == signal.SIGINT:
        assert process.returncode == 130
        assert stderr.strip() == "geep: Interrupted. Run the same command to resume."
    with open_run("demo", config, {}) as run:
        assert run.path == tmp_path / "run"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")
def test_two_processes_give_the_weights_of_one(tmp_path):
    flags = ["--model", str(create_tiny_model()), "--method", "geep", "--steps", "6", "--batch-size", "8"]
    flags += ["--precision", "float32", "--out"]
    launcher = ["accelerate", "launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", find_free_port()]
    command = [*launcher, "-m", "geep_nb.jobs.launch", *flags, tmp_path / "two"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    launch([*flags, str(tmp_path / "one")])

    one, two = (load_file(tmp_path / name / "embeddings.safetensors")["input_embeddings"] for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)
    # Sharding changes the order of summation, so equal bits would mean that no work was shared.
    assert not torch.equal(two, one)
    identities = [json.loads((tmp_path / name / "run.json").read_text())["identity"] for name in ("one", "two")]
    assert identities[0] == identities[1]
