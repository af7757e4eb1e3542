"""Builds the CPU library, and the CUDA one wherever nvcc is, with Ninja.

Neither library uses the Python C API, so one wheel serves every Python version.
docs/install.md lists the environment variables, and docs/architecture.md says which sources go where.
"""

import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / "build" / "native"
SOURCES = Path("../../csrc")  # as Ninja sees it from BUILD
OLDEST_TORCH = (2, 10)
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"
NAMED_ARCHITECTURES = {"Turing": "7.5", "Ampere": "8.0;8.6", "Ada": "8.9", "Hopper": "9.0"}


def find_nvcc() -> str | None:
    if os.environ.get("TORCHEXT_CUDA") == "0":
        return None
    places = [f"{os.environ[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    return next(filter(None, map(shutil.which, [*places, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)


def architectures() -> list[str]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
    for name, numbers in NAMED_ARCHITECTURES.items():
        listed = listed.replace(name, numbers)
    entries = listed.replace(";", " ").split()
    for entry in entries:
        if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", entry):
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST: expected entries such as 8.0 or 9.0+PTX, got {entry!r}")
    return entries


def gencode(entry: str) -> str:
    number = entry.removesuffix("+PTX").replace(".", "")
    ptx = f",compute_{number}" if entry.endswith("+PTX") else ""
    return f"-gencode=arch=compute_{number},code=[sm_{number}{ptx}]"


def command(*words: object) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def find_torch() -> Path:
    """PyTorch's folder, found without importing it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("Building torchext needs PyTorch 2.10 or later: install it first.")
    version = importlib.metadata.version("torch")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        raise SystemExit(f"Building torchext needs PyTorch 2.10 or later, and this is PyTorch {version}.")
    return Path(spec.origin).parent


def sources(pattern: str) -> list[Path]:
    return sorted(path.relative_to(ROOT / "csrc") for path in (ROOT / "csrc").rglob(pattern))


def is_for_host(path: Path) -> bool:
    return path.name.endswith("cpu.cpp") or path.parts[0] == "io" or "host" in path.parts


def ninja_file(nvcc: str | None) -> str:
    torch = find_torch()
    cxx = command(*shlex.split(os.environ.get("CXX", "c++")))
    launcher = os.environ.get("TORCHEXT_LAUNCHER", "")
    shared = command("-std=c++20", "-O3", f"-I{SOURCES}", "-isystem", torch / "include")
    shared += " -DTORCH_TARGET_VERSION=0x020a000000000000"
    host = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-Wall", "-Wextra"]
    link = f"-shared {command(f'-L{torch}/lib')} -ltorch_cpu {os.environ.get('LDFLAGS', '')}"
    lines = [
        "rule cxx",
        f"  command = {launcher} {cxx} {shared} {command(*host)} {os.environ.get('CXXFLAGS', '')}"
        " -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc\n  description = c++ $in",
        f"rule link\n  command = {cxx} $in {link} -o $out\n  description = link $out",
    ]
    objects = {f"{path}.o": path for path in sources("*.cpp")}
    if nvcc:
        device = command(*map(gencode, architectures()), "-Xcompiler=" + ",".join(host))
        lines += [
            "rule nvcc",
            f"  command = {launcher} {command(nvcc)} {shared} -DUSE_CUDA -x cu --expt-relaxed-constexpr"
            f" --extended-lambda {device} {os.environ.get('NVCCFLAGS', '')} -MD -MF $out.d -c $in -o $out",
            "  depfile = $out.d\n  deps = gcc\n  description = nvcc $in",
            # An empty stand-in records the dependency even where PyTorch is a CPU build.
            f"rule stand_in\n  command = {cxx} -shared -Wl,-soname,$out -x c++ /dev/null -o $out",
            "build libtorch_cuda.so: stand_in",
            f"rule link_cuda\n  command = {command(nvcc)} {device} $in {link} -lcublas"
            " -Xlinker=--exclude-libs,ALL,--no-as-needed,libtorch_cuda.so -o $out\n  description = link $out",
        ]
        passes = sources("*pass.cpp")
        kernels = {f"{path}.cuda.o": path for path in [*sources("*.cu"), *passes]}
        # These come first, because they take longest.
        lines += [f"build {name}: nvcc {SOURCES / path}" for name, path in kernels.items()]
        bindings = [name for name, path in objects.items() if not is_for_host(path) and path not in passes]
        lines.append(f"build cuda.so: link_cuda {' '.join([*bindings, *kernels])} | libtorch_cuda.so")
    lines += [f"build {name}: cxx {SOURCES / path}" for name, path in objects.items()]
    lines.append(f"build cpu.so: link {' '.join(objects)}")
    return "\n".join(lines) + "\n"


def build_record(nvcc: str | None) -> str:
    record: dict[str, object] = {"torch": importlib.metadata.version("torch"), "cuda": None}
    if nvcc:
        version = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
        record |= {"cuda": re.findall(r"release (\d+\.\d+)", version)[0], "architectures": architectures()}
    return json.dumps(record)


class BuildNative(build_ext):  # type: ignore[misc, unused-ignore]
    def run(self) -> None:
        if sys.platform != "linux":
            raise SystemExit(f"torchext builds on Linux only, and this is {sys.platform}.")
        nvcc = find_nvcc()
        BUILD.mkdir(parents=True, exist_ok=True)
        (BUILD / "build.ninja").write_text(ninja_file(nvcc))
        (BUILD / "build.json").write_text(build_record(nvcc))
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        if subprocess.run([self.ninja(), "-C", BUILD, "-j", jobs]).returncode:
            advice = " TORCHEXT_CUDA=0 builds it without the CUDA library." if nvcc else ""
            raise SystemExit(
                f"torchext did not compile. It needs a C++20 compiler, which CXX can name.{advice}"
            )

        folder = (ROOT if self.inplace else Path(self.build_lib)) / "torchext" / "_native"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for name in ["build.json", "cpu.so", *(["cuda.so"] if nvcc else [])]:
            shutil.copy2(BUILD / name, folder / name)

    @staticmethod
    def ninja() -> str:
        folder = importlib.import_module("ninja").BIN_DIR if importlib.util.find_spec("ninja") else None
        found = shutil.which("ninja", path=folder or None) or shutil.which("ninja")
        if found is None:
            raise SystemExit("Building torchext needs Ninja: run `pip install ninja`.")
        return found

    def get_outputs(self) -> list[str]:
        return [str(path) for path in Path(self.build_lib, "torchext", "_native").glob("*")]

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class AnyPythonWheel(bdist_wheel):  # type: ignore[misc, unused-ignore]
    def run(self) -> None:
        # Modules left by an earlier build would go into the wheel, though the checkout has lost them.
        shutil.rmtree(Path(self.get_finalized_command("build").build_lib, "torchext"), ignore_errors=True)
        super().run()

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("torchext._native", sources=[])],
    cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel},
)
