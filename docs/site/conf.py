"""Sphinx's settings. The site's source is the repository's root, so relative links work in both."""

import inspect
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

from sphinx.util.logging import getLogger

from attn_inputs.schema.fields import ALIASES, TENSOR_FIELDS
from attn_inputs.schema.model import Frozen

project = html_title = "attn_inputs"
release = metadata.version("attn-inputs")
root_doc = "README"
include_patterns = ["README.md", "MIGRATION.md", "CHANGELOG.md", "docs/*.md", "docs/site/*.rst"]
exclude_patterns = [".*", "build", "dist"]  # so that they are not searched

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
smartquotes = False

autodoc_default_options = {"members": True, "special-members": "__call__"}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # with their aliases spelled out, some fill a screen
autodoc_mock_imports = ["transformers"]  # which takes seconds to import
napoleon_use_ivar = True
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = html_copy_source = False

warn = getLogger(__name__).warning
FIELD_FORMS = {
    name: f"{side}, {field.shape.value}, {field.dtype}{', for each group' * by_group}."
    for field in TENSOR_FIELDS
    for by_group, names in enumerate((field.names, field.list_names))
    for side, name in zip(("Host", "Device"), names, strict=False)
}


def add_navigation(app, name, source):
    """The sidebar follows the README's table of pages, so a page that it lacks is an error."""
    if name == root_doc:
        pages = re.findall(r"\]\(([\w/]+)\.md\)", source[0].partition("## Manual")[2])
        source[0] += "\n".join(["\n```{toctree}\n:hidden:\n", *pages, "docs/site/api", "```\n"])


def config_signature(app, kind, name, value, options, signature, returned):
    """pydantic's own shows its validators, and makes every argument a keyword."""
    if kind != "class" or not issubclass(value, Frozen):
        return None
    arguments = []
    for argument, field in value.model_fields.items():
        default = None if field.default_factory else field.default
        arguments.append(argument if field.is_required() else f"{argument}={default}")
    return f"({', '.join(arguments)})", None


def as_rst(app, kind, name, value, options, lines):
    """Docstrings put code in single backticks, even within a word, and a bar is only a bar."""
    owner, _, member = name.rpartition(".")
    if owner.endswith("PyAttentionInputs") and member in FIELD_FORMS:
        lines[0] = f"{FIELD_FORMS[member]} {lines[0]}"
    text = re.sub(
        r"(?<![:`])`([^`]+)`(?!`)|\|",
        lambda match: rf"\ ``{match[1]}``\ " if match[1] else r"\|",
        "\n".join(lines),
    )
    lines[:] = text.split("\n")


def require_docstring(app, kind, name, value, skip, options):
    if name in ALIASES:
        return True
    is_code = inspect.isroutine(value) or isinstance(value, property)
    if skip and is_code and not name.startswith(("_", "model_")) and not inspect.getdoc(value):
        warn(f"{getattr(value, 'fget', value).__qualname__} is public, and has no docstring")
    return None


def finish(app, error):
    if error is not None or app.builder.name != "html":
        return
    shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))
    domain = app.env.domains["py"]
    shown = {name.rpartition(".")[2] for name in domain.objects}
    for module in domain.modules:
        for name in set(sys.modules[module].__all__) - shown:
            warn(f"{module}.{name} is public, and the API reference lacks it")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-signature", config_signature)
    app.connect("autodoc-process-docstring", as_rst, priority=600)  # after napoleon
    app.connect("autodoc-skip-member", require_docstring)
    app.connect("build-finished", finish)
