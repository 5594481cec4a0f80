"""The process group of a job, and its collective operations. With a single process, each is a no-op."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rcl_core.devices import get_default_device
from rcl_core.errors import RclError, format_truncated_list
from rcl_core.signals import is_distributed_worker

# Ranks call init_process_group only after decoding the data set, which can take much longer on one node.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. Every process must call the collective methods in the same order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1  # the number of processes in the job
    local_world_size: int = 1  # the number of processes on this machine
    has_process_group: bool = False

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_shard_range(self, row_count: int, rank: int | None = None, group_size: int = 1) -> range:
        """Return the rows of `rank`, by default this process. A shard may be empty.

        Shards consist of whole groups of `group_size` rows, and differ by at most one group. The last shard also has
        the rows after the last complete group.
        """
        if rank is None:
            rank = self.rank
        group_count = row_count // group_size
        start = group_size * (group_count * rank // self.world_size)
        stop = group_size * (group_count * (rank + 1) // self.world_size)
        return range(start, row_count if rank == self.world_size - 1 else stop)

    def all_gather_rows(self, shard: Tensor, row_count: int, group_size: int = 1) -> Tensor:
        """Concatenate every process's `shard` of `get_shard_range` into a tensor (row_count, ...)."""
        if not self.has_process_group:
            return shard
        shard_sizes = [len(self.get_shard_range(row_count, rank, group_size)) for rank in range(self.world_size)]
        padded_shard = shard.new_zeros(max(shard_sizes), *shard.shape[1:])  # all_gather requires equal shapes
        padded_shard[: len(shard)] = shard
        padded_shards = [torch.empty_like(padded_shard) for _ in range(self.world_size)]
        dist.all_gather(padded_shards, padded_shard)
        return torch.cat([padded[:size] for padded, size in zip(padded_shards, shard_sizes, strict=True)])

    def all_reduce_tensors(self, tensors: list[Tensor]) -> None:
        """Replace each tensor in place by its sum over the processes, with one all_reduce."""
        if not self.has_process_group:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        sums = flat.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, sums, strict=True):
            tensor.copy_(total.view_as(tensor))

    def check_consistency(self, values: dict[str, Any]) -> None:
        """Raise an RclError that names the keys of `values` that differ between the processes."""
        if not self.has_process_group:
            return
        values_by_rank: list[Any] = [None] * self.world_size
        dist.all_gather_object(values_by_rank, values)
        differing_keys = [key for key in values if any(other.get(key) != values[key] for other in values_by_rank)]
        if differing_keys:
            raise RclError(f"The nodes of this job differ in: {format_truncated_list(differing_keys)}.")

    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 only. Every process returns its result, or raises its RclError."""
        if not self.has_process_group:
            return function()
        outcome: Any = None
        if self.is_main_process:
            try:
                outcome = function()
            except RclError as error:
                outcome = error
        objects = [outcome]
        dist.broadcast_object_list(objects)
        if isinstance(objects[0], RclError):
            raise objects[0]
        return objects[0]


def check_gpu_count(process_count: int) -> None:
    """Raise an RclError if this machine has GPUs, but fewer than `process_count`."""
    gpu_count = torch.cuda.device_count()
    if 0 < gpu_count < process_count:
        raise RclError(f"{process_count} processes need a GPU each, but this machine has {gpu_count}.")


@contextmanager
def init_distributed(store: "dist.Store | None" = None) -> Iterator[DistributedContext]:
    """Yield the context that the launcher's environment variables describe, or else that of a single process.

    The ranks rendezvous through `store`, or through torchrun's TCP store if it is None. CUDA is used if available.
    """
    device = get_default_device()
    if not is_distributed_worker():
        yield DistributedContext(device)
        return
    local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
    if device.type == "cuda":
        check_gpu_count(local_world_size)
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    owns_process_group = not dist.is_initialized()
    if owns_process_group:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            timeout=_PROCESS_GROUP_TIMEOUT,
        )
    yield DistributedContext(device, dist.get_rank(), dist.get_world_size(), local_world_size, has_process_group=True)
    if owns_process_group:
        dist.destroy_process_group()
