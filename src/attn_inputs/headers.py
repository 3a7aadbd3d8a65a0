"""Where a C++ engine's build finds the installed headers."""

from importlib.resources import files


def get_include() -> str:
    """The directory to add to the include path for `<attn_inputs/torch.h>`."""
    return str(files("attn_inputs") / "include")


def get_cmake_dir() -> str:
    """The value of `attn_inputs_DIR` for CMake's `find_package(attn_inputs)`."""
    return str(files("attn_inputs") / "cmake")
