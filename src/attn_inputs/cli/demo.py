"""`attn-inputs demo`."""

import math
from enum import StrEnum
from typing import Annotated, NoReturn

import typer

from attn_inputs.cli.terminal import complain

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def demo(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Your own prompts. By default, a dozen of ours.")
    ] = None,
    model: Annotated[
        str, typer.Option(help="A Hugging Face model id, or a folder.")
    ] = DEFAULT_MODEL,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Run a tiny model that needs no download.")
    ] = False,
    draft: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Speculate with this model, which must share the tokenizer. With "
            "--random-weights, a noisy copy of the tiny model stands in for it.",
        ),
    ] = None,
    draft_tokens: Annotated[
        int, typer.Option(min=1, max=64, help="Drafts that each step checks for a request.")
    ] = 4,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
    batch_size: Annotated[int, typer.Option(min=1, help="Requests that run at once.")] = 8,
    device: Annotated[Device, typer.Option(help="auto is the GPU, if any.")] = Device.AUTO,
    backend: Annotated[
        str, typer.Option(help="auto, sdpa, triton, flashinfer or varlen.")
    ] = "auto",
) -> None:
    """Answer prompts with a real model, by continuous batching on a paged cache."""
    try:
        import torch
        from rich.console import Console

        from attn_inputs.backends import BACKENDS, UnsupportedError
        from attn_inputs.demo import models, session
        from attn_inputs.demo.prompts import PROMPTS
        from attn_inputs.runner import CaptureError
    except ModuleNotFoundError as error:
        _fail(f"the demo needs {error.name}: in the checkout, run pip install '.[transformers]'")

    if backend not in ("auto", *BACKENDS):
        _fail(f"--backend must be auto, {', '.join(BACKENDS)}, not {backend!r}")
    if random_weights and model != DEFAULT_MODEL:
        _fail("--random-weights runs a model of its own, so it can't be given with --model")
    if not 0 <= temperature < math.inf:
        _fail(f"--temperature must be 0 or more, and finite, not {temperature}")
    if device is Device.CUDA and not torch.cuda.is_available():
        _fail("--device cuda needs a GPU, and torch finds none")
    for prompt in prompts or ():
        _check_prompt(prompt)
    where = torch.device(
        "cuda" if device is not Device.CPU and torch.cuda.is_available() else "cpu"
    )

    def load(name: str) -> models.Chat:
        typer.echo(f"Loading {name!r}", err=True)
        try:
            return models.pretrained(name, where)
        except (OSError, ValueError) as error:
            _fail(f"can't load {name!r}: {error}\n--random-weights runs the demo with no download.")

    chat, drafter = models.random_weights(where) if random_weights else load(model), None
    if draft is not None and random_weights:
        typer.echo(f"A noisy copy of the tiny model stands in for {draft!r}", err=True)
        drafter = models.blurred(chat.model)
    elif draft is not None:
        other = chat if draft == model else load(draft)
        if not chat.shares_tokenizer(other):
            _fail(f"--draft {draft!r} has another tokenizer than {model!r}")
        drafter = other.model
    try:
        session.answer(
            chat,
            prompts or PROMPTS,
            Console(),
            max_new_tokens=max_new_tokens,
            batch_size=batch_size,
            backend=backend,
            temperature=temperature,
            draft=drafter,
            drafts=draft_tokens,
        )
    except (ValueError, UnsupportedError, CaptureError) as error:
        _fail(str(error))


def _check_prompt(prompt: str) -> None:
    if not prompt.strip():
        _fail("a prompt is empty")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        _fail(f"the prompt {prompt!a} has bytes that are not text in this terminal's encoding")


def _fail(message: str) -> NoReturn:
    complain(" ".join(message.splitlines()))
    raise typer.Exit(2)
