"""Fuzzes the parsers: `python -m tests.fuzz [TARGET ...] [--seconds 600]`.

See docs/internals/fuzzing.md.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.fuzz import engine


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(engine.TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="processor time for each target")
    parser.add_argument("--jobs", type=int, default=1, help="targets that run at once")
    parser.add_argument(
        "--folder", type=Path, default=engine.ROOT / "build" / "fuzz", help="keeps the corpora"
    )
    arguments = parser.parse_args()
    targets = arguments.targets or engine.TARGETS
    for target in targets:
        if problem := engine.problem(target):
            parser.error(problem)
    folder = arguments.folder.resolve()
    if set(targets) & set(engine.NATIVE):
        engine.build(folder, "-O1")

    def passes(target):
        seconds = executions = 0
        # libFuzzer counts wall time, so a busy machine needs more rounds. The corpus carries over.
        while seconds < arguments.seconds:
            found = engine.run(target, folder, f"-max_total_time={max(int(arguments.seconds - seconds), 60)}")
            if found.failed:
                print(f"{target}: FAILED\n{found.log[-6000:]}", flush=True)
                return False
            seconds, executions = seconds + found.seconds, executions + found.executions
        print(f"{target}: {seconds:.0f} s, {executions:,} inputs, {found.edges:,} edges covered", flush=True)
        return True

    with ThreadPoolExecutor(arguments.jobs) as pool:
        return 0 if all(list(pool.map(passes, targets))) else 1


if __name__ == "__main__":
    sys.exit(main())
