"""How much memory a device has left."""

import re
from pathlib import Path

import torch

from wootz.runtime import DeviceLike, resolve_device


def available_host_memory(meminfo: Path = Path("/proc/meminfo")) -> int:
    """Includes the page cache, which the system gives up on demand."""
    match = re.search(r"^MemAvailable:\s*(\d+) kB", meminfo.read_text(), re.MULTILINE)
    if not match:
        raise OSError(f"{meminfo} has no MemAvailable line")
    return int(match[1]) * 1024


def free_memory(device: DeviceLike = None) -> int:
    """The bytes that new tensors on `device` can take."""
    device = resolve_device(device)
    if device.type == "cpu":
        return available_host_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    # Where the GPU shares the host's memory, CUDA counts the page cache as used.
    if torch.cuda.get_device_properties(device).is_integrated:
        return available_host_memory() + cached
    return torch.cuda.mem_get_info(device)[0] + cached


def require_memory(what: str, needed: int, device: torch.device) -> None:
    if needed > (free := free_memory(device)):
        raise MemoryError(f"{what} needs {needed:,} bytes on {device}, and {free:,} are free")
