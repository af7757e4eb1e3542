"""Sends an object's tensors from a loader's worker in one piece of shared memory, which is used again.

PyTorch would make new shared memory for each tensor of each batch, and touching new pages costs a worker more
than filling them. A piece's first byte says whether the receiver still has a tensor in it.
"""

import io
import os
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from torchext.data._entry import Bytes

_ALIGNMENT = 64
# Two batches are on their way, one is in use, and one is being filled.
_MOST_PIECES = 4
# Batches differ in size, so a new piece has this much room to spare.
_SPARE = 1 / 8
_pieces: list[Tensor] = []


def _part(memory: Bytes, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    # A storage of its own, so saving one tensor does not save the others. It keeps `memory` alive.
    piece = memory[start : start + dtype.itemsize * torch.Size(shape).numel()]
    return torch.from_numpy(piece).view(dtype).view(shape).detach()


class _Packer(ForkingPickler):
    """Pickles all but the plain host tensors, and gives those a place."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[tuple[int, Tensor]] = []
        self.size = _ALIGNMENT

    def persistent_id(self, value: Any) -> tuple[int | None, torch.dtype, tuple[int, ...]] | None:
        if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided:
            return None
        if value.requires_grad or value.is_quantized or value.is_nested:
            return None
        if not value.numel():
            return None, value.dtype, tuple(value.shape)
        start = self.size
        self.tensors.append((start, value))
        self.size += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        return start, value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    memory: Bytes

    def persistent_load(self, place: Any) -> Tensor:
        start, dtype, shape = place
        return torch.empty(shape, dtype=dtype, device="cpu") if start is None else _part(self.memory, *place)


def _release(piece: Tensor, process: int) -> None:
    if os.getpid() == process:  # and not a fork of it
        piece.numpy()[0] = 0


def _receive(kind: type[object], attributes: bytes, piece: Tensor) -> object:
    unpacker = _Unpacker(io.BytesIO(attributes))
    unpacker.memory = piece.numpy()
    weakref.finalize(unpacker.memory, _release, piece, os.getpid()).atexit = False
    received = kind.__new__(kind)
    vars(received).update(unpacker.load())
    return received


def _claim(size: int) -> Tensor:
    used = [piece for piece in _pieces if piece.numpy()[0]]
    free = [piece for piece in _pieces if len(piece) >= size and not any(piece is other for other in used)]
    if not free:
        free = [torch.empty(int(size * (1 + _SPARE)), dtype=torch.uint8, device="cpu").share_memory_()]
    free[0].numpy()[0] = 1
    _pieces[:] = [*used, *free][-_MOST_PIECES:]
    return free[0]


def _send(value: object) -> Any:
    if get_worker_info() is None:
        return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    attributes = io.BytesIO()
    packer = _Packer(attributes)
    packer.dump(vars(value))
    piece = _claim(packer.size)
    for start, tensor in packer.tensors:
        _part(piece.numpy(), start, tensor.dtype, tensor.shape).copy_(tensor)
    return _receive, (type(value), attributes.getvalue(), piece)


def send_in_one_piece(kind: type[object]) -> None:
    ForkingPickler.register(kind, _send)
