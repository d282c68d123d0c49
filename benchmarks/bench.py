"""fedbias against expert scripts. docs/performance.md explains the parts and their figures.

Tables go to standard output in Markdown, and progress to standard error. Answers that disagree
end the run with an error; a missed target is only marked.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import avx2, report

DEFAULT = ("precision", "throughput", "uncompiled")
PARTS = (*DEFAULT, "backends", "sampled_clients", "models", "forecasts", "scaling")
PARTS += ("monitor", "summaries")
BUDGET = 1e13  # so many that only its tolerance ends a run
CONTENDERS = ("fedbias", "c", "c-series", "torch.compile", "numpy", "jax", "numba")


def contenders(text):
    names = text.lower().split(",")
    if not set(names) <= set(CONTENDERS):
        raise argparse.ArgumentTypeError(f"choose among {', '.join(CONTENDERS)}")
    return names


def counts(text):
    return [int(count) for count in text.split(",")]


def parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "parts",
        nargs="*",
        metavar="PART[:ROW]",
        help=f"among {', '.join(PARTS)}; by default the first {len(DEFAULT)}",
    )
    add("--heart", type=Path, metavar="FILE", help="the heart data; else made-up rows of its shape")
    add("--avx2", action="store_true", help="keep every contender from using AVX-512")
    add("--only", type=contenders, metavar="A,B", help=f"among {', '.join(CONTENDERS)}")
    add("--chains", type=counts, metavar="M,N", help="the numbers of chains to try")
    add("--budget", type=float, default=BUDGET, metavar="GRADIENTS", help="for a tolerance")
    add("--lap", type=float, default=2.0, metavar="SECONDS", help="the length of one timed run")
    add("--laps", type=int, default=5, help="how many of them each contender makes")
    return parser


def chosen(parser, names):
    """Return the rows to run of each part."""
    parts = {}
    for name, _, row in (name.partition(":") for name in names):
        if name not in PARTS:
            parser.error(f"there is no part {name!r}; choose among {', '.join(PARTS)}")
        part = importlib.import_module(f"parts.{name}")
        if row and row not in part.ROWS:
            parser.error(f"{name} has no row {row!r}; choose among {', '.join(part.ROWS)}")
        parts.setdefault(part, []).extend([row] if row else part.ROWS)
    return parts


def main():
    options = parser().parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.avx2 and "FEDBIAS_BENCH_AVX2" not in os.environ:
            # Libraries read these as they load, so it takes a new process.
            variables = os.environ | avx2.environment(folder) | {"FEDBIAS_BENCH_AVX2": "1"}
            return subprocess.run([sys.executable, *sys.argv], env=variables).returncode
        if "OMP_NUM_THREADS" in os.environ:
            report.note("Unset OMP_NUM_THREADS: it limits fedbias's threads, but not the scripts'.")
        # Empty caches, so that times of compiling are real.
        os.environ.update(XDG_CACHE_HOME=folder, TORCHINDUCTOR_CACHE_DIR=folder)
        for part, rows in chosen(parser(), options.parts or DEFAULT).items():
            part.main(options, rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
