"""Runs clang-tidy on the C++ and CUDA sources, or on the given files, unless they passed as they are."""

import argparse
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Most of a file's time goes into system headers, so the files of a kind share a precompiled copy: of those
# that the project's headers with these suffixes include, less those with this prefix.
KINDS = {
    "cuda": ((".h", ".cuh"), "torch/csrc/"),
    "binding": ((".h",), ("cuda", "cub/")),
    "plain": ((".h",), ("cuda", "cub/", "torch/csrc/")),
}
FEWEST_TO_PRECOMPILE = 4
# Holds an empty file for each source that passed, named by a digest of all that the verdict depends on.
PASSED = ROOT / "build" / "tidy"


def compiler_flags(llvm: Path) -> list[str]:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("PyTorch's headers are needed: run this with the project's Python")
    flags = ["-std=c++20", f"-I{ROOT / 'csrc'}", "-isystem", str(Path(spec.origin).parent / "include")]
    # The system's own C++ library, which the build uses, in place of the one that came with LLVM.
    flags += ["--no-default-config", "--sysroot=/", "--gcc-toolchain=/usr"]
    flags += [f"-resource-dir={folder}" for folder in llvm.glob("lib/clang/*")]
    return [*flags, "-DTORCH_TARGET_VERSION=0x020a000000000000"]


def cuda_flags() -> list[str] | None:
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        return None
    cuda = Path(nvcc).resolve().parents[1]
    flags = ["-xcuda", f"--cuda-path={cuda}", "--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"]
    return [*flags, "-isystem", f"{cuda}/include/cccl", "-isystem", f"{cuda}/include", "-DUSE_CUDA"]


@functools.cache
def text_with_headers(path: Path) -> str:
    """A source, and each of the project's headers that it reaches."""
    texts, pending = {}, [path]
    while pending:
        if (file := pending.pop()) not in texts and file.exists():
            texts[file] = file.read_text("utf-8")
            names = re.findall(r'^#include "(.*)"', texts[file], re.M)
            pending += [folder / name for name in names for folder in (ROOT / "csrc", file.parent)]
    return "".join(texts.values())


def kind_of(path: Path) -> str:
    if path.suffix == ".cu":
        return "cuda"
    return "binding" if "<torch/csrc/" in text_with_headers(path) else "plain"


def precompile(kind: str, clang: Path, flags: list[str], folder: Path) -> list[str]:
    """Precompiles a kind's system headers, and returns the flags that use them."""
    suffixes, left_out = KINDS[kind]
    text = "".join(path.read_text() for path in (ROOT / "csrc").rglob("*") if path.suffix in suffixes)
    names = sorted(set(re.findall(r"^#include <(.*)>", text, re.M)))
    source, output = folder / f"{kind}.cpp", folder / f"{kind}.pch"
    source.write_text("".join(f"#include <{name}>\n" for name in names if not name.startswith(left_out)))
    # The driver has no way to ask for a precompiled CUDA header, but the front end has.
    emit = [f"-Xclang={word}" for word in ("-emit-pch", "-fpch-instantiate-templates", "-o", output)]
    subprocess.run([clang, *flags, "-fsyntax-only", *emit, source], check=True)
    return ["-include-pch", str(output)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llvm", type=Path, default=ROOT / ".venv" / "tools" / "llvm", help="holds bin/clang-tidy"
    )
    parser.add_argument("files", nargs="*", type=Path)
    arguments = parser.parse_args()
    everything = [path for folder in ("csrc", "tests") for path in (ROOT / folder).rglob("*")]
    files = sorted(path for path in arguments.files or everything if path.suffix in (".cpp", ".cu"))
    common, cuda = compiler_flags(arguments.llvm), cuda_flags()
    if cuda is None:
        print("nvcc is missing, so the CUDA sources are not checked")
        files = [path for path in files if path.suffix != ".cu"]
    clang, tidy = (arguments.llvm / "bin" / name for name in ("clang", "clang-tidy"))

    version = subprocess.run([tidy, "--version"], capture_output=True, text=True, check=True).stdout
    settings = repr((version, common, cuda, (ROOT / ".clang-tidy").read_text("utf-8")))

    def stamp(path: Path) -> Path:
        return PASSED / hashlib.sha256((settings + text_with_headers(path)).encode()).hexdigest()

    PASSED.mkdir(parents=True, exist_ok=True)
    total, files = len(files), [path for path in files if not stamp(path).exists()]

    def flags_of(kind: str) -> list[str]:
        flags = [*common, *(cuda if cuda and kind == "cuda" else [])]
        if clang.exists() and sum(kind_of(path) == kind for path in files) >= FEWEST_TO_PRECOMPILE:
            flags += precompile(kind, clang, flags, Path(folder))
        return flags

    def passes(path: Path) -> bool:
        command = [tidy, "--quiet", path, "--", *flags[kind_of(path)]]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            print(result.stdout + result.stderr, flush=True)
        else:
            stamp(path).touch()
        return result.returncode == 0

    jobs = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        flags = dict(zip(KINDS, pool.map(flags_of, KINDS), strict=True))
        clean = sum(pool.map(passes, files))
    print(
        f"clang-tidy: {clean} of {len(files)} changed files are clean, and {total - len(files)} are unchanged"
    )
    return 0 if clean == len(files) else 1


if __name__ == "__main__":
    sys.exit(main())
