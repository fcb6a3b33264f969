"""What ranks do through torch.distributed: meet, map each other's memory, and add up what that does not take."""

import contextlib
import functools
import socket
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from wootz.runtime import is_batch_invariant

STAGING_BYTES = 64 << 20


class Mapping(NamedTuple):
    """A buffer on each rank."""

    addresses: list[int]
    multicast: int
    owners: Any  # What keeps them alive.


class Unmapped(Exception):
    """The reason why ranks cannot write to each other's memory."""


class Group:
    """It has process groups of its own, so that they have its timeout."""

    def __init__(self, parent: Any, device: torch.device, timeout: float, nccl: bool) -> None:
        members = dist.get_process_group_ranks(parent or dist.group.WORLD)
        new_group: Any = functools.partial(
            dist.new_group, members, timedelta(seconds=timeout), use_local_synchronization=True
        )
        self.device, self._hosts = device, new_group("gloo")
        self.rank, self.ranks = dist.get_rank(self._hosts), len(members)
        self._devices, self._staging, self.registered = self._hosts, None, False
        if nccl and device.type == "cuda" and dist.is_nccl_available():
            self._devices = new_group("nccl", device_id=device)  # Else torch may bind it to LOCAL_RANK's.
            with torch.cuda.device(device):
                dist.all_reduce(torch.zeros(1, device=device), group=self._devices)  # It cannot start in a capture.
                self._staging = self._new_staging()

    def _new_staging(self) -> Tensor:
        """Registered as symmetric memory, where NCCL and the cards have that."""
        backend = self._devices._get_backend(self.device)
        able = torch.cuda.nccl.version() >= (2, 27) and backend.supports_tensor_alloc(self.device)
        self.registered = all(self.gather(able))
        self._pool = torch.cuda.MemPool(backend.mem_allocator) if self.registered else None
        with torch.cuda.use_mem_pool(self._pool) if self._pool else contextlib.nullcontext():
            staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=self.device)
        if self._pool:
            backend.register_mem_pool(self._pool, symm=True)
        return staging

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.ranks
        dist.all_gather_object(values, value, group=self._hosts)
        return values

    def meet(self, timeout: float) -> None:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=timeout)
        self._hosts.allreduce([torch.zeros(1, device="cpu")], options).wait()

    def _unless_any(self, reason: str | None) -> None:
        if first := next(filter(None, self.gather(reason)), None):
            raise Unmapped(first)

    def map(self, nbytes: int) -> Mapping:
        """Buffers full of 0xFF. It succeeds on all ranks or on none."""
        if self.device.type != "cuda":
            raise Unmapped("they are CPUs")
        hosts, cards = zip(*self.gather((socket.gethostname(), _uuid(self.device.index))), strict=True)
        if len(set(hosts)) > 1:
            raise Unmapped("they are on several machines")
        others = [i for i in range(torch.cuda.device_count()) if i != self.device.index and _uuid(i) in cards]
        linked = all(torch.cuda.can_device_access_peer(self.device, other) for other in others)
        self._unless_any(None if linked else "their GPUs have no access to each other")

        def on_all(step: Any) -> Any:
            result = reason = None
            try:
                result = step()
            except (RuntimeError, ImportError) as error:
                reason = f"torch's symmetric memory failed: {str(error).splitlines()[0]}"
            self._unless_any(reason)
            return result

        def allocate() -> Tensor:
            from torch.distributed import _symmetric_memory

            return _symmetric_memory.empty(nbytes, dtype=torch.uint8, device=self.device)

        def connect() -> Any:
            handle = dist._symmetric_memory.rendezvous(buffer, self._hosts)
            buffer.fill_(0xFF)
            torch.cuda.synchronize(self.device)
            return handle

        with torch.cuda.device(self.device):
            buffer = on_all(allocate)
            handle = on_all(connect)
        offset = buffer.data_ptr() - handle.buffer_ptrs[self.rank]  # Within a pool's segment.
        multicast = 0 if offset else handle.multicast_ptr  # Some releases of torch count the offset in, and some not.
        return Mapping([address + offset for address in handle.buffer_ptrs], multicast, (buffer, handle))

    def scratch(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Where `add_up` would copy such a part to."""
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        if self._staging is None or nbytes > STAGING_BYTES:
            return like.new_empty(shape, dtype=dtype)
        return self._staging[:nbytes].view(dtype).view(shape)

    def add_up(self, part: Tensor) -> Tensor:
        """The sum, which the next call may overwrite."""
        if self._staging is None or is_batch_invariant():  # NCCL's order depends on a value's place in the message.
            parts = [part.new_empty(part.shape) for _ in range(self.ranks)]
            dist.all_gather(parts, part.contiguous(), group=self._devices)
            return functools.reduce(Tensor.add_, parts[1:], parts[0].float()).to(part.dtype)
        total = self.scratch(part, part.shape, part.dtype)
        step = STAGING_BYTES // part.itemsize
        for own, into in zip(part.reshape(-1).split(step), total.view(-1).split(step), strict=True):
            dist.all_reduce(staged := self.scratch(own, own.shape, own.dtype).copy_(own), group=self._devices)
            into.copy_(staged)
        return total

    def abort(self) -> None:
        """Ends any of NCCL's kernels that are waiting."""
        if self._devices is not self._hosts:
            self._devices.abort()


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
