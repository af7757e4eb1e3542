"""Installs torchext in each way that docs/install.md gives, into new environments outside the checkout."""

import argparse
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from scripts.packages import ROOT, install, project_file

OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.14"
OLDEST_TORCH, TOO_OLD_TORCH = "2.10", "2.9"
# torchaudio has a PyTorch of its own, under which a tensor that is passed twice can fail silently.
PEER_TORCH = ["torch==2.11.0", "torchaudio==2.11.0"]
PEER_TESTS = "same_tensor or torchaudio"
# These test the checkout: they compile its sources or compare its files.
CHECKOUT_TESTS = ["tests/fuzz", "tests/test_docs.py"]


class Failure(Exception):
    """A check that did not hold."""


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


def run(*command: str | Path, cwd: Path, fails: bool = False) -> str:
    """A command's output. It sees nothing of the checkout but what it is given."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    expect(
        bool(result.returncode) == fails,
        f"{shlex.join(map(str, command))} exited with {result.returncode}:\n{result.stdout}",
    )
    return result.stdout


def package_files() -> set[str]:
    """The checkout's package, without what building and running add to it."""
    paths = (path.relative_to(ROOT) for path in (ROOT / "torchext").rglob("*") if path.is_file())
    return {str(path) for path in paths if not {"__pycache__", "_native"} & set(path.parts)}


def has_peer_tests(path: Path) -> bool:
    return re.search(rf"def test\w*({PEER_TESTS.replace(' or ', '|')})", path.read_text("utf-8")) is not None


def expect_files(archive: Path, names: Iterable[str], wanted: set[str]) -> None:
    missing = sorted(wanted.difference(names))
    expect(not missing, f"{archive.name} lacks {', '.join(missing)}")


def expect_licence(archive: Path, metadata: str) -> None:
    expect("\nLicense-Expression: Apache-2.0\n" in metadata, f"{archive.name} does not state its licence")


class Environment:
    """A new virtual environment, whose commands run in a folder beside it."""

    def __init__(self, folder: Path, python: str | Path, *requirements: str | Path) -> None:
        self.folder = folder
        self.bin = folder / "venv" / "bin"
        folder.mkdir()
        run(python, "-m", "venv", "--without-pip", "venv", cwd=folder)
        install(requirements, self.bin / "python")

    def python(self, *arguments: str | Path, fails: bool = False) -> str:
        return run(self.bin / "python", *arguments, cwd=self.folder, fails=fails)

    def describe(self) -> str:
        """Its versions, as the `torchext` command gives them. The package must be the installed one."""
        lines = run(self.bin / "torchext", "info", cwd=self.folder)
        info = dict(re.findall(r"^([\w ]+): +(.*)", lines, re.M))
        expect(f" in {self.bin.parent}/" in info["torchext"], f"imported torchext {info['torchext']}")
        return f"Python {info['Python']}, PyTorch {info['PyTorch']}, {info['CPU library'].split(',')[0]}"


class Checks:
    """Each check takes a folder to make, and returns a line on what it saw."""

    def __init__(self, scratch: Path, short_demo: bool, pytest_options: list[str]) -> None:
        self.scratch = scratch
        self.demo_options = ["--ce-epochs", "1", "--epochs", "1"] if short_demo else []
        self.pytest_options = pytest_options

    def build(self, hook: str) -> Path:
        folder = self.scratch / hook
        program = f"import sys; from setuptools import build_meta; build_meta.{hook}(sys.argv[1])"
        run(sys.executable, "-c", program, folder, cwd=ROOT)
        return next(folder.iterdir())

    @functools.cached_property
    def wheel(self) -> Path:
        """Made in the checkout, so of the objects that are there already."""
        path = self.build("build_wheel")
        expect("-py3-none-linux_" in path.name, f"{path.name} is not for every Python")
        info = "-".join(path.name.split("-")[:2]) + ".dist-info"
        with zipfile.ZipFile(path) as archive:
            wanted = {"torchext/py.typed", f"{info}/licenses/LICENSE", f"{info}/licenses/NOTICE"}
            expect_files(path, archive.namelist(), wanted | package_files())
            expect_licence(path, archive.read(f"{info}/METADATA").decode())
        return path

    @functools.cached_property
    def sdist(self) -> Path:
        path = self.build("build_sdist")
        with tarfile.open(path) as archive:
            names = {name.partition("/")[2] for name in archive.getnames()}
            metadata = archive.extractfile(f"{path.name.removesuffix('.tar.gz')}/PKG-INFO")
            expect_licence(path, metadata.read().decode() if metadata else "")
        native = {str(source.relative_to(ROOT)) for source in (ROOT / "csrc").rglob("*.*")}
        expect_files(path, names, {"LICENSE", "NOTICE"} | native | package_files())
        expect(not any(name.endswith(".so") for name in names), f"{path.name} holds a built library")
        return path

    def find_python(self, version: str) -> Path:
        """From PATH if it is there and runs, else from conda-forge."""
        found = shutil.which(f"python{version}")
        if found and subprocess.run([found, "--version"], capture_output=True).returncode == 0:
            return Path(found)
        prefix = self.scratch / f"python{version}"
        if not prefix.exists():
            conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), "")
            expect(conda, f"this needs python{version}, or micromamba, mamba or conda, on PATH")
            options = ["--yes", "--override-channels", "--channel", "conda-forge", "--prefix", str(prefix)]
            run(conda, "create", *options, f"python={version}", cwd=self.scratch)
        return prefix / "bin" / "python"

    def demo(self, environment: Environment) -> str:
        versions = environment.describe()
        output = environment.python("-m", "torchext", "demo", *self.demo_options)
        rates = re.findall(r"([\d.]+%) \(\d+/\d+\)", output)
        expect(len(rates) >= 2, f"the demo printed no word error rates:\n{output}")
        return f"{versions}; the demo's word error rate goes from {rates[0]} to {rates[-1]}"

    def from_wheel(self, folder: Path) -> str:
        names = f"{self.wheel.name} and {self.sdist.name} are complete"
        environment = Environment(folder, sys.executable, self.wheel, *PEER_TORCH, "pytest", "hypothesis")
        demo = self.demo(environment)
        environment.python("-c", "import torchaudio")  # or its comparisons would skip
        files = [path for path in (ROOT / "tests").rglob("test_*.py") if has_peer_tests(path)]
        tests = self.run_tests(environment, "-k", PEER_TESTS, *(path.relative_to(ROOT) for path in files))
        return f"{names}; {demo}; {tests}"

    def from_source(self, folder: Path, git: bool, isolated: bool) -> str:
        file = project_file()
        tools = [] if isolated else file["build-system"]["requires"]
        environment = Environment(folder, sys.executable, "pip", *file["project"]["dependencies"], *tools)
        source = f"git+{ROOT.as_uri()}" if git else self.sdist
        options = [] if isolated else ["--no-build-isolation"]
        environment.python("-m", "pip", "install", "--no-cache-dir", *options, source)
        return self.demo(environment)

    def run_tests(self, environment: Environment, *options: str | Path) -> str:
        """Runs the sdist's CPU tests without its package, so that they can import only the installed one."""
        folder = environment.folder
        run("tar", "-xf", self.sdist, "--strip-components=1", cwd=folder)
        for name in ("torchext", "torchext.egg-info"):
            shutil.rmtree(folder / name)
        # The manual has links into the package.
        (folder / "torchext").symlink_to(next(folder.glob("venv/lib/*/site-packages/torchext")))
        output = environment.python("-m", "pytest", "-q", "-m", "not cuda", *options, *self.pytest_options)
        return output.splitlines()[-1]

    def tests(self, folder: Path, python: str, torch: str) -> str:
        environment = Environment(folder, self.find_python(python), f"{self.wheel}[test]", torch)
        versions = environment.describe()
        return f"{versions}; {self.run_tests(environment, *(f'--ignore={path}' for path in CHECKOUT_TESTS))}"

    def oldest_headers(self, folder: Path) -> str:
        requirements = [f"torch=={OLDEST_TORCH}.*", *project_file()["build-system"]["requires"], "pip"]
        builder = Environment(folder, self.find_python(OLDEST_PYTHON), *requirements)
        builder.python(
            "-m", "pip", "wheel", "--no-cache-dir", "--no-deps", "--no-build-isolation", self.sdist
        )
        wheel = next(folder.glob("*.whl"))
        install([wheel], builder.bin / "python")
        return f"{self.demo(builder)}\n    {self.demo(Environment(folder / 'newest', sys.executable, wheel))}"

    def too_old(self, folder: Path) -> str:
        others = [name for name in project_file()["project"]["dependencies"] if not name.startswith("torch")]
        requirements = [f"torch=={TOO_OLD_TORCH}.*", *others, "pip", "setuptools", "ninja"]
        environment = Environment(folder, self.find_python(OLDEST_PYTHON), *requirements)
        pip = ["-m", "pip", "install", "--no-cache-dir", "--no-deps", "--no-build-isolation"]
        outputs = {"building": environment.python(*pip, self.sdist, fails=True)}
        environment.python(*pip, self.wheel)
        outputs["importing"] = environment.python("-c", "import torchext", fails=True)
        message = rf"torchext needs PyTorch {OLDEST_TORCH} or later, and this is PyTorch {TOO_OLD_TORCH}\..*"
        for step, output in outputs.items():
            expect(re.search(message, output), f"{step} does not name both versions:\n{output}")
        return f"building and importing say: {re.findall(message, output)[0]}"


CHECKS: dict[str, Callable[[Checks, Path], str]] = {
    "wheel": Checks.from_wheel,
    "sdist": functools.partial(Checks.from_source, git=False, isolated=False),
    "sdist-isolated": functools.partial(Checks.from_source, git=False, isolated=True),
    "git": functools.partial(Checks.from_source, git=True, isolated=False),
    "git-isolated": functools.partial(Checks.from_source, git=True, isolated=True),
    "oldest": functools.partial(Checks.tests, python=OLDEST_PYTHON, torch=f"torch=={OLDEST_TORCH}.*"),
    "newest": functools.partial(Checks.tests, python=NEWEST_PYTHON, torch="torch"),
    "oldest-headers": Checks.oldest_headers,
    "too-old": Checks.too_old,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"{', '.join(CHECKS)} (all of them)")
    parser.add_argument("--short-demo", action="store_true", help="train one epoch of each stage")
    parser.add_argument("--pytest", type=shlex.split, default=[], metavar="OPTIONS", help="as in '-x -n 4'")
    parser.add_argument("--keep", action="store_true", help="leave the environments, to look into a failure")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - CHECKS.keys():
        parser.error(f"unknown check {min(unknown)!r}: choose from {', '.join(CHECKS)}")
    scratch = Path(tempfile.mkdtemp(prefix="torchext-installs-")).resolve()
    os.environ["TORCHEXT_CACHE"] = str(scratch / "cache")
    # The checks use one path in turn, so that they share PyTorch's bytecode and a compiler cache's objects.
    os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    checks = Checks(scratch, arguments.short_demo, arguments.pytest)
    status = 0
    try:
        for check in arguments.checks or CHECKS:
            folder = scratch / (check if arguments.keep else "check")
            try:
                print(f"{check}: ok. {CHECKS[check](checks, folder)}", flush=True)
            except Failure as failure:
                print(f"{check}: FAILED. {failure}", flush=True)
                status = 1
            if not arguments.keep:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        if arguments.keep:
            print(f"The environments are in {scratch}.")
        else:
            shutil.rmtree(scratch)
    return status


if __name__ == "__main__":
    sys.exit(main())
