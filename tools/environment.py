"""A virtual environment outside the checkout, and what any install of the package must do in it."""

import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

OLD_CODE = """\
from attn_inputs import PyAttentionInputs

def lengths(inputs: PyAttentionInputs) -> None:
    inputs.kv_lengths_device = inputs.cu_seqlens_host
"""

IMPORT_ALL = """\
import importlib, pathlib, pkgutil, sys, attn_inputs
assert pathlib.Path(attn_inputs.__file__).is_relative_to(sys.prefix), attn_inputs.__file__
assert (pathlib.Path(attn_inputs.get_include()) / "attn_inputs/torch.h").is_file()
assert (pathlib.Path(attn_inputs.get_cmake_dir()) / "attn_inputsConfig.cmake").is_file()
for module in pkgutil.walk_packages(attn_inputs.__path__, "attn_inputs."):
    importlib.import_module(module.name)
"""


def run(*command: object, status: int = 0, **options: object) -> str:
    """The command's output. If it ends with another status, show all that it said and exit."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if done.returncode != status:
        sys.exit(f"{words} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


class Environment:
    def __init__(self, folder: Path, python: str | Path = sys.executable) -> None:
        self.folder, self.python = folder, folder / "venv/bin/python"
        run(python, "-m", "venv", folder / "venv")
        (folder / "old.py").write_text(OLD_CODE)

    def run(self, program: str, *arguments: object, status: int = 0) -> str:
        return run(self.python.with_name(program), *arguments, status=status, cwd=self.folder)

    def expect(self, text: str, program: str, *arguments: object, status: int = 0) -> None:
        output = self.run(program, *arguments, status=status)
        if text not in output:
            sys.exit(f"{program} {arguments} didn't say {text!r}:\n{output}")

    def borrow_packages(self) -> None:
        """Whatever it lacks, such as torch, from this environment but without its .pth files."""
        own = self.run("python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
        Path(own.strip(), "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def check_without_torch(self) -> None:
        self.run("python", "-c", "import torch", status=1)
        self.expect("legacy-name", "attn-inputs", "lint", "old.py", status=1)

    def check_with_torch(self) -> None:
        """Needs transformers too."""
        self.run("python", "-c", IMPORT_ALL)
        self.expect("tokens", "attn-inputs", "demo", "--random-weights")

    def test(self, *names: str) -> str:
        """Run these of the checkout's tests on the installed package, and return the count."""
        tests = [ROOT / "tests" / name for name in names]
        output = self.run("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)
        return output.splitlines()[-1]
