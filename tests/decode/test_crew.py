"""The GPU's schedule, on threads of the CPU: see crew.cpp."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent


def test_a_crew_of_threads_finds_what_one_thread_does_without_a_race(tmp_path):
    compiler = shutil.which(os.environ.get("CXX", "c++")) or pytest.skip("there is no C++ compiler")
    folders = [f"-I{FOLDER.parents[1] / 'csrc'}", f"-I{Path(torch.__file__).parent / 'include'}"]
    build = [compiler, "-std=c++20", "-O1", "-pthread", *folders, "-o", tmp_path / "crew"]
    # ThreadSanitizer may be missing, or refuse this kernel's address layout.
    trial = [*build, "-fsanitize=thread", "-xc++", "-"]
    built = subprocess.run(trial, input=b"int main() {}", capture_output=True).returncode == 0
    sanitize = built and subprocess.run([tmp_path / "crew"], capture_output=True).returncode == 0
    subprocess.run([*build, *["-fsanitize=thread"] * sanitize, FOLDER / "crew.cpp"], check=True)
    done = subprocess.run([tmp_path / "crew", "60"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout) > 5000
