"""Builds the CPU library, and the CUDA one wherever nvcc is, with Ninja.

Neither library uses the Python C API, so one wheel serves every Python version. PyTorch's cpp_extension
would not do: it sees no CUDA under a CPU build of PyTorch, and cannot link one object into two libraries.
docs/install.md lists the environment variables, and docs/internals/contributing.md the sources' places.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / "build" / "native"
SOURCES = Path("../../csrc")  # as Ninja sees it from BUILD
OLDEST_TORCH = (2, 10)
OLDEST_NVCC = (12, 4)
OLDEST_GPU = (7, 5)
# Machine code for 8.0 also runs on 8.6 and 8.9, and so on within each major number.
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0 10.0 12.0+PTX"
NAMED_ARCHITECTURES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}
WITHOUT_CUDA = "TORCHEXT_CUDA=0 builds torchext without the CUDA library."


class Toolkit(NamedTuple):
    nvcc: str
    version: str
    #: Entries such as 8.0 and 9.0+PTX.
    architectures: list[str]


def note(text: str) -> None:
    print(f"torchext: {text}", file=sys.stderr)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def output(*words: str) -> str:
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def visible_gpus() -> list[str]:
    """Their compute capabilities, from the driver: PyTorch may not be whole yet."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for device in range(count.value):
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        found.append(f"{major.value}.{minor.value}")
    return found


def requested_architectures() -> list[str]:
    """TORCH_CUDA_ARCH_LIST, as PyTorch reads it."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if listed == ["native"]:
        return visible_gpus()
    entries = " ".join(NAMED_ARCHITECTURES.get(entry, entry) for entry in listed) or DEFAULT_ARCHITECTURES
    for entry in entries.split():
        if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", entry):
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST: expected entries such as 8.0 or 9.0+PTX, got {entry!r}")
    return entries.split()


def buildable(entries: list[str], known: set[tuple[int, ...]]) -> list[str]:
    """Leaves out the GPUs that torchext or nvcc cannot serve. PTX stands in where a later GPU would lose."""
    known = {capability for capability in known if capability >= OLDEST_GPU}
    kept: dict[str, bool] = {}
    for entry in entries:
        name, ptx = entry.removesuffix("+PTX"), entry.endswith("+PTX")
        if numbers(name) < OLDEST_GPU:
            note(f"{entry} is left out: the kernels need compute capability 7.5 or more.")
            if not ptx or any(numbers(other) >= OLDEST_GPU and "+PTX" in other for other in entries):
                continue
            name = "7.5"
        elif numbers(name) not in known:
            name, ptx = "{}.{}".format(*max(other for other in known if other < numbers(name))), True
            note(f"this nvcc does not know {entry}, so those GPUs get {name}+PTX.")
        kept[name] = kept.get(name, False) or ptx
    if not kept:
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST: expected an entry of 7.5 or more. {WITHOUT_CUDA}")
    return [name + "+PTX" * kept[name] for name in sorted(kept, key=numbers)]


def find_toolkit() -> Toolkit | None:
    places = [f"{os.environ[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    nvcc = next(filter(None, map(shutil.which, [*places, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)
    if nvcc is None or os.environ.get("TORCHEXT_CUDA") == "0":
        return None
    if not (entries := requested_architectures()):
        note("no GPU is visible, so the CUDA library is left out.")
        return None
    version = re.findall(r"release (\d+\.\d+)", output(nvcc, "--version"))[0]
    if numbers(version) < OLDEST_NVCC:
        raise SystemExit(
            f"Building torchext needs nvcc 12.4 or later, and {nvcc} is {version}. CUDA_HOME can name "
            f"another toolkit, and {WITHOUT_CUDA}"
        )
    theirs = runpy.run_path(str(find_torch() / "version.py"))["cuda"]
    # No error: the PyTorch that a wheel is built against need not be the one that it will run under.
    if theirs and numbers(theirs)[0] != numbers(version)[0]:
        note(
            f"{nvcc} is CUDA {version}, and this PyTorch was built for CUDA {theirs}. The CUDA library will "
            f"load only under a PyTorch for CUDA {numbers(version)[0]}. CUDA_HOME can name another toolkit."
        )
    known = re.findall(r"sm_(\d+)(\d)\b", output(nvcc, "--list-gpu-code"))
    return Toolkit(nvcc, version, buildable(entries, {tuple(map(int, pair)) for pair in known}))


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
    if numbers(version) < OLDEST_TORCH:
        raise SystemExit(f"Building torchext needs PyTorch 2.10 or later, and this is PyTorch {version}.")
    return Path(spec.origin).parent


def sources(pattern: str) -> list[Path]:
    return sorted(path.relative_to(ROOT / "csrc") for path in (ROOT / "csrc").rglob(pattern))


def is_for_host(path: Path) -> bool:
    return path.name.endswith("cpu.cpp") or path.parts[0] == "io" or "host" in path.parts


def ninja_file(toolkit: Toolkit | None) -> str:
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
    if toolkit:
        nvcc = toolkit.nvcc
        for_host = "-Xcompiler=" + ",".join(host)
        device = command(*map(gencode, toolkit.architectures), for_host)
        lines += [
            f"device = {device}",
            "rule nvcc",
            f"  command = {launcher} {command(nvcc)} {shared} -DUSE_CUDA -x cu --expt-relaxed-constexpr"
            f" --extended-lambda $device {os.environ.get('NVCCFLAGS', '')} -MD -MF $out.d -c $in -o $out",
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
        for name, path in kernels.items():
            lines.append(f"build {name}: nvcc {SOURCES / path}")
            # wgmma needs the target 9.0a, which every GPU of 9.0 runs, and no other.
            if path.name == "hopper.cu" and (9, 0) in map(numbers, toolkit.architectures):
                lines.append(f"  device = {command(gencode('9.0a'), '-DTORCHEXT_HOPPER', for_host)}")
        bindings = [name for name, path in objects.items() if not is_for_host(path) and path not in passes]
        lines.append(f"build cuda.so: link_cuda {' '.join([*bindings, *kernels])} | libtorch_cuda.so")
    lines += [f"build {name}: cxx {SOURCES / path}" for name, path in objects.items()]
    lines.append(f"build cpu.so: link {' '.join(objects)}")
    return "\n".join(lines) + "\n"


def source_digest() -> str:
    digest = hashlib.sha256()
    for pattern in ("torchext/**/*.py", "csrc/**/*.*"):
        for path in sorted(ROOT.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def build_record(toolkit: Toolkit | None) -> str:
    record: dict[str, object] = {"torch": importlib.metadata.version("torch"), "cuda": None}
    record["source"] = source_digest()
    if toolkit:
        record |= {"cuda": toolkit.version, "architectures": toolkit.architectures}
    return json.dumps(record)


class BuildNative(build_ext):  # type: ignore[misc, unused-ignore]
    def run(self) -> None:
        if sys.platform != "linux":
            raise SystemExit(f"torchext builds on Linux only, and this is {sys.platform}.")
        toolkit = find_toolkit()
        BUILD.mkdir(parents=True, exist_ok=True)
        (BUILD / "build.ninja").write_text(ninja_file(toolkit))
        (BUILD / "build.json").write_text(build_record(toolkit))
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        if subprocess.run([self.ninja(), "-C", BUILD, "-j", jobs]).returncode:
            advice = f" {WITHOUT_CUDA}" if toolkit else ""
            raise SystemExit(
                f"torchext did not compile. It needs a C++20 compiler, which CXX can name.{advice}"
            )

        # The checkout always gets them: a Python that is started there imports it, not the installed copy.
        for root in [ROOT] if self.inplace else [ROOT, Path(self.build_lib)]:
            folder = root / "torchext" / "_native"
            folder.mkdir(parents=True, exist_ok=True)
            for name in ["build.json", "cpu.so", *(["cuda.so"] if toolkit else [])]:
                # Renamed into place, so that a running program keeps the library that it has mapped.
                Path(shutil.copy2(BUILD / name, folder / f"{name}.new")).replace(folder / name)
            if not toolkit:
                (folder / "cuda.so").unlink(missing_ok=True)

    @staticmethod
    def ninja() -> str:
        beside_python = [sysconfig.get_path("scripts", scheme) for scheme in ("posix_prefix", "posix_user")]
        found = shutil.which("ninja", path=os.pathsep.join([*os.get_exec_path(), *beside_python]))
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
