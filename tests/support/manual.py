"""Runs the manual's shell commands at a tiny size."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest

from ossdg_components.cli import main
from tests.support.runs import TINY_FLAGS

ROOT = Path(__file__).parents[2]
# Installation, the tests, the docs build and the whole set of benchmarks are steps of .ci/run.
CI_COMMAND = re.compile(
    r"pip install |python3 -m pip install uv$|python3\.14 -m venv |\. \.venv/bin/activate$"
    r"|bash \.ci/run$|sphinx-build |pytest( |$)|python -m benchmarks$"
)
UV_PREFIX = re.compile(r"python3 -m uv run --extra \w+ ")
# Appended by the start of the program's name; the first match applies.
TINY_PROGRAM_FLAGS = {
    "examples/": ["--steps", "2"],
    "benchmarks.gpu": ["--rehearse"],
    "benchmarks.timm_families": ["--family", "resnet"],
    "benchmarks.adaptation": ["--seeds", "0", "--methods", "dann", "kase"],
    "benchmarks.source_only": [
        *("--methods", "debug", "ada", "--protocols", "office31", "--backbone", "test_resnet"),
        *("--steps", "2", "--image_size", "32"),
    ],
    "benchmarks.": [],
    "benchmarks": ["--cases", "tiny", "--seconds", "0"],
}


def run_shell(code, data_root):
    """Run each command of a block. An unsupported command fails the test."""
    for line in code.replace("\\\n", "").splitlines():
        for part in line.split("&&"):
            words = shlex.split(UV_PREFIX.sub("", part), comments=True)
            if words and not CI_COMMAND.match(" ".join(words)):
                print("$", *words)
                run_command(words, data_root)


def run_command(words, data_root):
    if ">" in words:
        with open(words[-1], "w", encoding="utf-8") as file, redirect_stdout(file):
            return run_command(words[: words.index(">")], data_root)
    words = replace_values(words, "--root", data_root)
    if "--seeds" in words:
        words = replace_values(words, "--seeds", words[words.index("--seeds") + 1])
    match words:
        case ["torchrun", *arguments]:
            run_two_nodes(arguments)
        case ["ossdg", *arguments] if "--devices" in arguments:
            run_processes([["-m", "ossdg_components", *replace_values(arguments, "--devices", 2)]])
        case ["ossdg", *arguments] | ["python", "-m", "ossdg_components", *arguments]:
            run_ossdg(arguments + ["--steps", "2"] * (arguments[:1] == ["demo"]))
        case ["python", "-m", name, *arguments]:
            spec = find_spec(name)
            spec = find_spec(f"{name}.__main__") if spec.submodule_search_locations else spec
            run_script(name, Path(spec.origin), arguments, spec.parent)
        case ["python", name, *arguments]:
            run_script(name, Path(name) if Path(name).exists() else ROOT / name, arguments)
        case _:
            pytest.fail(f"run_command does not support {words}")


def replace_values(words, flag, value):
    """Return ``words`` with one value after ``flag``, if the flag is present."""
    if flag not in words:
        return words
    start = words.index(flag) + 1
    end = next((i for i in range(start, len(words)) if words[i].startswith("-")), len(words))
    return [*words[:start], str(value), *words[end:]]


def get_exit_status(function, *arguments):
    try:
        return function(*arguments)
    except SystemExit as error:
        return error.code


def run_ossdg(arguments):
    assert not get_exit_status(main, arguments), arguments


def check_synopsis(text):
    """For a command that is named without its values, require each flag to be in its help."""
    words = text.split()[1:]
    command = words[:1] if re.fullmatch(r"[a-z]+", words[0]) else []
    with redirect_stdout(StringIO()) as help_text:
        run_ossdg([*command, "--help"])
    assert set(re.findall(r"--\w+", text)) <= set(re.findall(r"--\w+", help_text.getvalue())), text


def run_script(name, path, arguments, package=None):
    """Run a file as ``__main__``. Its ``__file__`` is moved, so it cannot write to the checkout."""
    flags = next((v for prefix, v in TINY_PROGRAM_FLAGS.items() if name.startswith(prefix)), [])
    moved_path = Path.cwd() / (path.relative_to(ROOT) if path.is_absolute() else path)
    namespace = {"__name__": "__main__", "__file__": str(moved_path), "__package__": package}
    with patch.object(sys, "argv", [name, *arguments, *flags]):
        code = compile(path.read_text("utf-8"), path, "exec")
        assert not get_exit_status(exec, code, namespace), name


def run_two_nodes(arguments):
    """Run torchrun's command as two nodes on loopback, each with one process."""
    arguments = replace_values(arguments, "--nproc-per-node", 1)
    arguments = replace_values(arguments, "--master-addr", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        launcher = ["-m", "torch.distributed.run", "--master-port", str(server.getsockname()[1])]
    run_processes([launcher + replace_values(arguments, "--node-rank", rank) for rank in (0, 1)])


def run_processes(argument_lists):
    """Train in subprocesses, which no monkeypatch reaches, so flags make the run tiny."""
    output_directory = Path(argument_lists[0][argument_lists[0].index("--out") + 1])
    flags = [flag for flag in TINY_FLAGS if not flag.startswith("--preset")]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, *arguments, *flags], env=environment, start_new_session=True
        )
        for arguments in argument_lists
    ]
    try:
        assert [process.wait(200) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert (output_directory / "run.json").exists()
    shutil.rmtree(output_directory)  # the page's next command is an alternative with the same --out
