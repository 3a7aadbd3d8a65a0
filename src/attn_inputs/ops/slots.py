"""Writing to a paged cache's slots in plain torch operations, with no sync."""

import torch
from torch import Tensor


def write_slots(slot_mapping: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """For each `(new, cache)`, put token t in its slot. A slot outside the cache is skipped."""
    # Dropping the skipped tokens would sync. Instead each repeats the write of a kept token, and
    # if none is kept, all rewrite slot 0 with what it holds.
    pages, page_size = pairs[0][1].shape[:2]
    kept = (slot_mapping >= 0) & (slot_mapping < pages * page_size)
    any_kept, a_kept_token = kept.max(0, keepdim=True)
    tokens = torch.where(kept, torch.arange(len(kept), device=kept.device), a_kept_token)
    slots = slot_mapping[tokens] * any_kept
    cells = (slots // page_size, slots % page_size)
    for new, cache in pairs:
        cache[cells] = torch.where(any_kept, new.index_select(0, tokens), cache[0, 0])
