"""A stand-in for a GPU. The project is told of a card, and its tensors on that card are CPU tensors with a mark.

They say that they are on CUDA, so the branches for a GPU are taken. An operation that CUDA would refuse raises.
"""

import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _device, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from arena_ray.models import kernels, packing

GIB = 2**30
CARDS = {
    "A10G": ("NVIDIA A10G", 22, 8),
    "H100": ("NVIDIA H100 80GB HBM3", 79, 9),
    "T4": ("Tesla T4", 14.5, 7),
}
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
BACKWARD = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad
aten = torch.ops.aten


def flash_attention(
    query, key, value, query_starts, key_starts, most_queries, most_keys, scale, window_size, enable_gqa
):
    """What `varlen_attn` is documented to compute: each query sees the keys up to its own place from the end."""
    assert query_starts.dtype == key_starts.dtype == torch.int32 and window_size[1] == 0 and enable_gqa
    assert query.dtype == key.dtype == value.dtype and query.device == key.device == key_starts.device
    assert (query_starts.diff().max(), key_starts.diff().max()) == (most_queries, most_keys)
    outputs, (queries, keys) = [], (x.diff().tolist() for x in (query_starts, key_starts))
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        visible = ((distance >= 0) & ((distance <= window_size[0]) | (window_size[0] < 0))).to(q.device)
        heads = [x.transpose(0, 1) for x in (q, k, v)]
        output = torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


class Gpu:
    """Answers CUDA's queries, and counts the bytes of the marked tensors. Other libraries still find no GPU."""

    def __init__(self, monkeypatch, card="A10G", count=1):
        name, gib, major = CARDS[card]
        self.properties = SimpleNamespace(name=name, total_memory=int(gib * GIB), major=major)
        self.count = count
        self.allocated = self.peak = self.operations = self.shortages = self.flash_calls = 0
        self.held_by_others = 0
        self.limit = None
        """Where set, an allocation past it fails, whatever the queries say."""
        self.is_in_a_gpu_call = False
        self._storages = weakref.WeakSet()
        self._monkeypatch = monkeypatch
        answers = {
            "is_available": lambda: sys._getframe(1).f_globals["__name__"].startswith(("arena_ray", "actors")),
            "device_count": lambda: self.count,
            "current_device": lambda: 0,
            "get_device_properties": lambda device=None: self.properties,
            "get_device_capability": lambda device=None: (major, 0),
            "mem_get_info": lambda: (self.free, self.properties.total_memory),
            "memory_allocated": lambda: self.allocated,
            "memory_reserved": lambda: self.allocated,
            "max_memory_allocated": lambda: self.peak,
            "synchronize": lambda: None,
        }
        for query, answer in answers.items():
            monkeypatch.setattr(torch.cuda, query, answer)

    @property
    def free(self):
        return self.properties.total_memory - self.held_by_others - self.allocated

    @contextmanager
    def running(self):
        """Within the block, tensors can be put on it."""
        autocast, is_autocast_enabled = torch.autocast.__init__, torch.is_autocast_enabled

        def counted_flash_attention(*arguments, **options):
            assert arguments[0].is_cuda and arguments[0].dtype == torch.bfloat16
            self.flash_calls += 1
            return flash_attention(*arguments, **options)

        with self._monkeypatch.context() as patched:
            patched.setattr(torch.autocast, "__init__", lambda own, device_type, *x, **y: autocast(own, "cpu", *x, **y))
            patched.setattr(torch, "is_autocast_enabled", lambda device_type=None: is_autocast_enabled("cpu"))
            patched.setattr(packing, "varlen_attn", counted_flash_attention)
            patched.setattr(kernels, "USES_ONEDNN", False)
            patched.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: (x.shape, x.dtype))
            with _Devices(self), _Rules(self):
                yield self

    def holds(self, value):
        return isinstance(value, torch.Tensor) and value.untyped_storage() in self._storages

    def take(self, value):
        for tensor in tree_leaves(value):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and not self.holds(tensor):
                self._allocate(tensor.untyped_storage())
        return value

    def _allocate(self, storage):
        if self.limit and self.allocated + storage.nbytes() > self.limit:
            self.shortages += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        self._storages.add(storage)
        self.allocated += storage.nbytes()
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size):
        self.allocated -= size

    @contextmanager
    def making(self, on_gpu):
        """Says where the tensors belong that one call of torch makes. With None, they follow its inputs."""
        before, self.is_in_a_gpu_call = self.is_in_a_gpu_call, on_gpu
        try:
            yield
        finally:
            self.is_in_a_gpu_call = before


class _Devices(TorchFunctionMode):
    """Translates the device that is asked for, and answers where a tensor is."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu
        self._places = {
            torch.Tensor.device.__get__: CUDA,
            torch.Tensor.is_cuda.__get__: True,
            torch.Tensor.is_cpu.__get__: False,
        }

    def __torch_function__(self, function, types, arguments=(), options=None):
        gpu, options = self._gpu, dict(options or {})
        if isinstance(function, torch._ops.OpOverload):  # autograd's own, which know only of the CPU
            return function(*arguments, **options)
        if function in self._places and gpu.holds(arguments[0]):
            return self._places[function]
        if function in (torch.Tensor.numpy, torch.Tensor.__array__) and gpu.holds(arguments[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if function is torch.Tensor.cpu:
            return self._moved(arguments[0], CPU)
        if function is torch.Tensor.to:
            return self._to(*arguments, **options)
        if function in BACKWARD:  # recomputed layers and our own gradients ask where their tensors are
            with gpu.making(any(map(gpu.holds, tree_leaves(arguments))) or None), self:
                return redispatch_function(function, types, arguments, options)
        options.pop("pin_memory", None)
        device = options.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE or CPU
        if device is None or function is torch._C._nn._parse_to:
            with gpu.making(any(map(gpu.holds, tree_leaves((arguments, options)))) or None):
                return function(*arguments, **options)
        on_gpu = torch.device(device).type == "cuda"
        with gpu.making(on_gpu):
            made = function(*arguments, **options | {"device": CPU if on_gpu else device})
        return gpu.take(made) if on_gpu else made

    def _to(self, tensor, *arguments, copy=False, **options):
        if arguments and isinstance(arguments[0], torch.Tensor):
            arguments = CUDA if self._gpu.holds(arguments[0]) else arguments[0].device, arguments[0].dtype
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        return self._moved(tensor, device or (CUDA if self._gpu.holds(tensor) else CPU), dtype, copy)

    def _moved(self, tensor, device, dtype=None, copy=False):
        on_gpu = device.type == "cuda"
        with self._gpu.making(on_gpu):
            return tensor.to(dtype=dtype, copy=copy or on_gpu != self._gpu.holds(tensor))


class _Rules(TorchDispatchMode):
    """Refuses to mix devices, as CUDA does, and marks what is made on the GPU."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        gpu, options = self._gpu, options or {}
        with torch._C.DisableTorchFunction():
            tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
            on_gpu = any(map(gpu.holds, tensors))
            if on_gpu:
                gpu.operations += 1
                self._require_one_device(function, tensors, options)
            output = function(*arguments, **options)
            is_placed = not tensors or "device" in options or function.overloadpacket in (aten.to, aten._to_copy)
            if function is aten.lift_fresh.default:
                return gpu.take(output) if gpu.is_in_a_gpu_call else output
            if is_placed and gpu.is_in_a_gpu_call is not None:
                on_gpu = gpu.is_in_a_gpu_call
            given = {tensor.untyped_storage() for tensor in tensors}
            new = [x for x in tree_leaves(output) if isinstance(x, torch.Tensor) and x.untyped_storage() not in given]
            if on_gpu:
                gpu.take(new)
            return output

    def _require_one_device(self, function, tensors, options):
        """CUDA takes numbers from the host, and indices for a tensor of its own."""
        name = function.overloadpacket.__name__
        if name == "copy_":
            return
        if name in ("index", "index_put_", "index_put", "_index_put_impl_"):
            tensors = [tensors[0], *(tensors[-1:] if "put" in name else ())]
            if not self._gpu.holds(tensors[0]):
                raise RuntimeError(f"{name}: a tensor on the CPU cannot take indices or values from cuda:0")
        if options.get("generator") is not None:
            raise RuntimeError(f"{name}: expected a 'cuda' device type for generator but found 'cpu'")
        if any(tensor.ndim and not tensor.is_meta and not self._gpu.holds(tensor) for tensor in tensors):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
