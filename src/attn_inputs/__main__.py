"""`python -m attn_inputs` is the `attn-inputs` command."""

from attn_inputs.cli import app

if __name__ == "__main__":
    app(prog_name="attn-inputs")
