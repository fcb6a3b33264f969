"""CUDA graphs."""

from collections.abc import Callable

import torch


def capture(work: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """Records `work` as a CUDA graph without running it, and returns the function that replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        # Not `torch.cuda.graph`, which first waits for the device and empties the allocator.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph.replay
