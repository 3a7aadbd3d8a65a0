"""The `attn-inputs` command. Each subcommand imports its machinery only once it runs."""

from typing import Annotated

import typer

from attn_inputs.cli.demo import demo
from attn_inputs.cli.lint import lint, rule
from attn_inputs.cli.migrate import migrate

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (migrate, lint, rule, demo):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"attn-inputs {version('attn-inputs')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Per-step attention metadata for PyTorch LLM serving."""
