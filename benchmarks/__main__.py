"""Runs the named benchmarks, or all of them, each in a process of its own."""

import pkgutil
import subprocess
import sys

import benchmarks

SHARED = ("__main__", "timing")

if __name__ == "__main__":
    found = pkgutil.iter_modules(benchmarks.__path__)
    names = sys.argv[1:] or [m.name for m in found if not m.ispkg and m.name not in SHARED]
    failed = [n for n in names if subprocess.call([sys.executable, "-m", f"benchmarks.{n}"])]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
