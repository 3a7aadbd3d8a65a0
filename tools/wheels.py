"""Builds a manylinux wheel for each CPython into dist/, once it passes tests outside the checkout.

It needs micromamba and no container. The Pythons, and a GCC that targets an old glibc, come from
conda-forge and are kept in build/wheels.
"""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from tools.environment import ROOT, Environment, run

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
GLIBC = "2.28"  # as for torch's own wheels
MACHINE = platform.machine()
TEST_PACKAGES = ("torch==2.13.0", "transformers", "pytest", "hypothesis")
# These reach all of the extension, which is what differs from wheel to wheel.
TESTS = ("step", "container", "runner/test_runner.py", "attention/test_attention.py")

LINK_FLAGS = (
    # The libstdc++ of those systems is too old for this GCC. Ours is hidden from torch's.
    "-static-libstdc++",
    "-Wl,--exclude-libs,ALL",
    # GCC's own defaults. conda-forge's add the toolchain's folder to the library search path.
    "-specs=builtin.specs",
)


def conda_programs(name: str, *packages: str) -> Path:
    prefix, done = ROOT / "build/wheels" / name, "\n".join(packages)
    record = prefix / "packages.txt"
    if not record.exists() or record.read_text() != done:
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ("--override-channels", "--channel", "conda-forge")
        run("micromamba", "create", "--yes", "--prefix", prefix, *channel, *packages)
        record.write_text(done)
    return prefix / "bin"


class Toolchain:
    def __init__(self) -> None:
        target = "linux-64" if MACHINE == "x86_64" else f"linux-{MACHINE}"
        compiler = (f"gxx_{target}=14", f"sysroot_{target}={GLIBC}")
        self._programs = conda_programs("tools", *compiler, "auditwheel", "patchelf", "uv")
        self._variables = os.environ | {
            "PATH": f"{self._programs}{os.pathsep}{os.environ['PATH']}",
            "CXX": f"{self._programs}/{MACHINE}-conda-linux-gnu-g++",
            "CXXFLAGS": "",  # the caller's could name its own processor
            "LDFLAGS": " ".join(LINK_FLAGS),
        }

    def run(self, program: str, *arguments: object) -> str:
        return run(self._programs / program, *arguments, env=self._variables)

    def build(self, kind: str, source: Path, python: Path, folder: Path) -> Path:
        self.run("uv", "build", f"--{kind}", "--python", python, "--out-dir", folder, source)
        (built,) = folder.glob("attn_inputs-*")
        return built

    def certify(self, wheel: Path, folder: Path) -> Path:
        """Tags it as manylinux, or fails if it needs anything that such a system may lack."""
        tag = f"manylinux_{GLIBC.replace('.', '_')}_{MACHINE}"
        self.run("auditwheel", "repair", "--plat", tag, "--only-plat", "-w", folder, wheel)
        (certified,) = folder.glob("*.whl")
        return certified

    def install(self, environment: Environment, *packages: object) -> None:
        """From wheels alone, as on a machine with no compiler."""
        into = ("--python", environment.python)
        self.run("uv", "pip", "install", *into, "--only-binary", ":all:", *packages)


def check(wheel: Path, environment: Environment, toolchain: Toolchain) -> str:
    toolchain.install(environment, wheel)
    (extension,) = environment.folder.glob("venv/lib/*/site-packages/attn_inputs/_native*.so")
    if folders := toolchain.run("patchelf", "--print-rpath", extension).strip():
        sys.exit(f"{wheel.name} would look for libraries in {folders}")
    environment.check_without_torch()
    toolchain.install(environment, *TEST_PACKAGES)
    environment.check_with_torch()
    return environment.test(*TESTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", choices=PYTHONS, default=PYTHONS)
    versions = parser.parse_args().python
    if sys.platform != "linux" or not shutil.which("micromamba"):
        sys.exit("building wheels needs Linux, and micromamba on the PATH")
    toolchain, dist = Toolchain(), ROOT / "dist"
    dist.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        sdist = toolchain.build("sdist", ROOT, Path(sys.executable), Path(scratch))
        for version in versions:
            folder = Path(scratch, version)
            python = conda_programs(version, f"python={version}") / "python"
            wheel = toolchain.build("wheel", sdist, python, folder / "built")
            wheel = toolchain.certify(wheel, folder / "certified")
            result = check(wheel, Environment(folder, python), toolchain)
            print(f"{Path(shutil.copy(wheel, dist)).relative_to(ROOT)}: {result}", flush=True)
            shutil.rmtree(folder)  # torch is large


if __name__ == "__main__":
    main()
