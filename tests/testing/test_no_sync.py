import pytest
import torch

from attn_inputs.testing import no_sync

WAITS = {
    "item": lambda pinned, target: target[0, 0].item(),
    "blocking copy": lambda pinned, target: target.copy_(pinned[:, :1024]),
    "event wait": lambda pinned, target: torch.cuda.current_stream().record_event().synchronize(),
    "device wait": lambda pinned, target: torch.cuda.synchronize(),
    "strided copy": lambda pinned, target: target.copy_(pinned[:, ::2], non_blocking=True),
}


@pytest.fixture
def tensors():
    return torch.ones(4096, 2048, pin_memory=True), torch.zeros(4096, 1024, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_waits_are_caught(tensors, wait):
    with pytest.raises(AssertionError, match="GPU"), no_sync(0.2):
        wait(*tensors)
    assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.gpu
def test_an_asynchronous_copy_passes(tensors):
    pinned, target = tensors
    with no_sync():
        target.copy_(pinned.view(-1, 1024)[:4096], non_blocking=True)
    assert target.all()


def test_other_errors_pass_through():
    with pytest.raises(RuntimeError, match="unrelated"), no_sync(0.01):
        raise RuntimeError("unrelated")
