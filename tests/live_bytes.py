"""The most memory that torch's operations hold at once. It works on fake tensors, which have sizes and no values."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    def __init__(self, counted=lambda tensor: True):
        super().__init__()
        self.now = self.peak = 0
        self._counted, self._storages = counted, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        output = function(*arguments, **options or {})
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and self._counted(tensor):
                self._hold(tensor.untyped_storage())
        return output

    def _hold(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size):
        self.now -= size
