"""Runs a function in several processes that meet through a file and talk over loopback."""

import multiprocessing
import os
import sys
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)


def run_ranks(function, ranks, *arguments, backend="gloo", seconds=120):
    """Call `function(rank, *arguments)` on each. A rank's failure, or a hang, is raised here."""
    # Forked from a server that has torch loaded, a rank starts in milliseconds.
    multiprocessing.set_forkserver_preload(["attn_inputs.distributed", "pytest"])
    with tempfile.TemporaryDirectory() as folder:
        context = torch.multiprocessing.start_processes(
            _rank_main,
            (function, ranks, arguments, backend, f"file://{folder}/store"),
            ranks,
            join=False,
            start_method="forkserver",
        )
        deadline = time.monotonic() + seconds
        try:
            while not context.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{function.__name__} hung")
        finally:
            for process in context.processes:
                process.kill()


def _rank_main(rank, function, ranks, arguments, backend, meeting_place):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group(backend, meeting_place, timedelta(minutes=5), ranks, rank)
    function(rank, *arguments)
    dist.destroy_process_group()
