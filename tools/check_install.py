"""Installs a wheel, an sdist and the git checkout, and uses each from outside the repository. Then
builds and tests with every dependency at the oldest release that `pyproject.toml` allows, and again
at the newest.

`--other-torch 2.14.1` also imports the same wheel under that torch release, a large download.
"""

import argparse
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from tools.environment import ROOT, Environment, run

# Between them, these use every dependency.
TESTS = (
    "cli/test_commands.py",
    "migration",
    "attention/test_attention.py",
    "integrations",
    "test_docs.py",
)

PRINT_VERSIONS = """\
import importlib.metadata, sys
print(*(f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:]), sep=", ", end="")
"""

ONE_STEP = """\
import torch
from attn_inputs import BatchConfig, CacheGroup, InputsBuilder
inputs = InputsBuilder(BatchConfig(2, 8, 8, [CacheGroup(4, 9)])).decode([5], block_ids=[[1, 2]])
assert inputs.slot_mapping_device.tolist() == [9]
print("a step under torch", torch.__version__)
"""


def check(source: str, folder: Path) -> None:
    environment = Environment(folder)
    environment.run("pip", "install", source)
    environment.check_without_torch()
    environment.borrow_packages()
    environment.check_with_torch()
    environment.expect("old.py:4: error: Incompatible", "python", "-m", "mypy", "old.py", status=1)
    print("works:", source, flush=True)


def dependencies() -> list[str]:
    """To build, to run, and of the transformers extra. torch, a large download, is borrowed."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    project = settings["project"]
    extra = project["optional-dependencies"]["transformers"]
    required = settings["build-system"]["requires"] + project["dependencies"] + extra
    return [requirement for requirement in required if Requirement(requirement).name != "torch"]


def at_floor(requirement: str) -> str:
    parsed = Requirement(requirement)
    floors = [clause.version for clause in parsed.specifier if clause.operator in (">=", "==")]
    if len(floors) != 1:
        sys.exit(f"pyproject.toml's {requirement} needs one lower bound")
    return f"{parsed.name}=={floors[0]}" + (f"; {parsed.marker}" if parsed.marker else "")


def check_releases(requirements: list[str], sdist: Path, folder: Path) -> None:
    """With the newest releases that meet `requirements`."""
    environment = Environment(folder)
    environment.run("pip", "install", "cmake", "ninja", *requirements)
    environment.run("pip", "install", "--no-build-isolation", sdist, *requirements)
    names = [Requirement(requirement).name for requirement in requirements]
    versions = environment.run("python", "-c", PRINT_VERSIONS, *names)
    print("testing with", versions, flush=True)
    environment.borrow_packages()
    environment.check_with_torch()
    print(environment.test(*TESTS), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other-torch", metavar="VERSION")
    other_torch = parser.parse_args().other_torch
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
        (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
        for index, source in enumerate((str(wheel), str(sdist), f"git+{ROOT.as_uri()}")):
            check(source, folder / str(index))
        check_releases([*map(at_floor, dependencies())], sdist, folder / "oldest")
        check_releases(dependencies(), sdist, folder / "newest")
        if other_torch:
            environment = Environment(folder / "other")
            environment.run("pip", "install", f"torch=={other_torch}", wheel)
            print(environment.run("python", "-c", ONE_STEP), end="")


if __name__ == "__main__":
    main()
