"""The processes that `torchrun` starts for one run. Without it, the team is one process."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from hazehawk.errors import HazehawkError, InputError, SetupError


@dataclass(frozen=True, slots=True)
class Team:
    """Every member must make the same calls in the same order. Only the leader touches files."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, over the members."""
        self._together(tensors, torch.float32, lambda flat: dist.all_reduce(flat.div_(self.size)))

    def follow(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite with the leader's."""
        self._together(tensors, torch.float64, lambda flat: dist.broadcast(flat, 0))

    def greatest(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def ask_leader(self, question: Callable[[], Any]) -> Any:
        """The leader's answer, which must be JSON. Its refusal ends every member."""
        if self.size == 1:
            return question()
        try:
            reply = {"answer": question()} if self.leads else {}
        except HazehawkError as error:
            reply = {"refusal": str(error)}
        # As text, because broadcasting an object would unpickle what the network delivers.
        mine = json.dumps(reply).encode() if self.leads else b""
        (length,) = self.greatest(len(mine))
        text = torch.tensor(list(mine.ljust(int(length))), dtype=torch.uint8)
        self.follow([text])
        reply = json.loads(text.numpy().tobytes())
        if "refusal" in reply:
            raise InputError(reply["refusal"])
        return reply["answer"]

    def _together(
        self, tensors: Sequence[Tensor], dtype: torch.dtype, exchange: Callable[[Tensor], object]
    ) -> None:
        if self.size == 1:
            return
        flat = torch.cat([tensor.to(self.device, dtype).flatten() for tensor in tensors])
        exchange(flat)
        for tensor, part in zip(
            tensors, torch.split(flat, [t.numel() for t in tensors]), strict=True
        ):
            tensor.copy_(part.view(tensor.shape))


@contextmanager
def joined(device_name: str) -> Iterator[Team]:
    """`device_name` is auto, cpu or cuda. Under `torchrun`, each process takes its own GPU."""
    if device_name == "auto":
        device_name = "cuda" if torch.cuda.is_available() else "cpu"
    if device_name == "cuda" and not torch.cuda.is_available():
        raise SetupError("PyTorch sees no CUDA device; use --device cpu or install a CUDA build")
    device = torch.device(device_name)
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield Team(device)
        return
    if device.type == "cuda":
        wanted, present = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if wanted > present:
            raise SetupError(f"{wanted} processes but {present} GPUs; lower --nproc-per-node")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
