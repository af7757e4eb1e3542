"""Builds and runs the libFuzzer targets: native.cpp under ASan and UBSan, and python.py under atheris."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.fuzz import seeds

ROOT = Path(__file__).resolve().parents[2]
NATIVE = ("lattices", "graphs", "alignments", "matrices", "model", "slf", "arpa")
PYTHON = ("mlf", "hmms", "lines", "sources")
TARGETS = NATIVE + PYTHON
# One input frees far less than this, and short stacks make each allocation cheaper.
ASAN_OPTIONS = "quarantine_size_mb=16:malloc_context_size=4"


class Result(NamedTuple):
    failed: bool
    log: str
    #: Of the processor.
    seconds: float
    executions: int
    #: Control-flow edges that the corpus reached at the start, and at the end.
    seed_edges: int
    edges: int


@cache
def compiler():
    """A command for a clang that has libFuzzer, or None."""
    llvm = os.environ.get("TORCHEXT_TEST_LLVM") or ROOT / ".venv" / "tools" / "llvm"
    for program in (Path(llvm) / "bin" / "clang", "clang"):
        if path := shutil.which(program):
            # The system's own C++ library, which the build uses, in place of one that came with LLVM.
            command = [
                path,
                "--driver-mode=g++",
                "--no-default-config",
                "--sysroot=/",
                "--gcc-toolchain=/usr",
            ]
            found = subprocess.run([*command, "-print-resource-dir"], capture_output=True, text=True).stdout
            if found and any(Path(found.strip()).glob("lib/*/libclang_rt.fuzzer*.a")):
                return command
    return None


def problem(target):
    """Why a target cannot run here, or None."""
    if target not in TARGETS:
        return f"expected one of {', '.join(TARGETS)}, got {target!r}"
    if target in PYTHON:
        return None if importlib.util.find_spec("atheris") else "atheris is not installed"
    places = "TORCHEXT_TEST_LLVM, .venv/tools/llvm or PATH"
    return None if compiler() else f"no clang with libFuzzer is in {places}"


def build(folder, optimisation):
    """Compiles the parsers and the targets as one unit, which reads the standard headers only once."""
    sources = sorted((ROOT / "csrc" / "io").rglob("*.cpp"))
    flags = ["-std=c++20", optimisation, "-gline-tables-only", "-w", f"-I{ROOT / 'csrc'}"]
    flags += ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    flags += ["-DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION"]
    # This catches an index past a vector's size that is within its capacity. _GLIBCXX_SANITIZE_VECTOR would
    # give false reports, as libFuzzer can bring copies of vector's functions that were built without it.
    flags += ["-D_GLIBCXX_ASSERTIONS"]
    flags += [f"--include={path}" for path in sources]
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run([*compiler(), *flags, ROOT / "tests/fuzz/native.cpp", "-o", folder / "native"], check=True)


def run(target, folder, *options):
    """Runs a target, or several of Python's joined by +. Its corpus, log and findings go in `folder`."""
    corpus = folder / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for name in target.split("+"):
        for index, seed in enumerate(getattr(seeds, name)()):
            (corpus / f"{name}-{index}").write_bytes(seed)
    if target in NATIVE:
        command = [folder / "native", corpus, "-malloc_limit_mb=200", "-rss_limit_mb=400"]
    else:
        # PyTorch alone takes about half of this.
        command = [sys.executable, "-m", "tests.fuzz.python", corpus, "-rss_limit_mb=1200"]
    command += [
        "-max_len=4096",
        "-timeout=60",
        "-print_final_stats=1",
        f"-artifact_prefix={folder}/{target}-",
    ]
    with open(folder / f"{target}.log", "w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            # A direct child would start with this process's peak memory, which libFuzzer holds against it.
            ["sh", "-c", '"$@"; exit $?', "sh", *command, *options],
            cwd=ROOT,
            env={"ASAN_OPTIONS": ASAN_OPTIONS, **os.environ, "TORCHEXT_FUZZ_TARGET": target},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log = output.read()

    def figure(pattern):
        return int(found[1]) if (found := re.search(pattern, log)) else 0

    return Result(
        process.returncode != 0,
        log,
        usage.ru_utime + usage.ru_stime,
        figure(r"number_of_executed_units: (\d+)"),
        figure(r"INITED +cov: (\d+)"),
        figure(r"DONE +cov: (\d+)"),
    )
