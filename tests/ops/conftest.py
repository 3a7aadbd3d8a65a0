import pytest
import torch

from attn_inputs.ops import dispatch
from tests.support.plans import PLANS


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_form(request, monkeypatch):
    """Like `device`, but also runs the kernels on the CPU, in Triton's slow interpreter."""
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("the kernels run compiled here")
        pytest.importorskip("triton")
        monkeypatch.setattr(dispatch, "uses_triton", lambda tensor: True)
        for plans in PLANS:
            monkeypatch.setattr(plans, "_plans", {})
            monkeypatch.setattr(plans, "_latest", None)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
