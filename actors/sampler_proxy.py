"""A trainer's hold on a `Sampler` that lives in an engine actor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from actors.engine import Place, Seat
from arena_ray.cluster.capacity import Slot
from arena_ray.training.episodes import Episode, Opening
from arena_ray.training.sampler import SamplerLostError
from arena_ray.work.engines import EngineSpec


class SamplerProxy:
    """Forwards a sampler's methods. It borrows an engine from the keeper when it first needs one, and after a loss."""

    def __init__(self, keeper: Any, spec: EngineSpec, slot: Slot | None = None) -> None:
        """The engine gets a `slot` of its own, or else stands on the caller's GPU."""
        self.takes_disk_form = spec.takes_disk_form
        self._keeper, self._spec, self._slot = keeper, spec, slot
        self._seat: Any = None
        self._engine: Any = None
        self._is_closed = False

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def receive(self, bucket: dict[str, Tensor]) -> None:
        if self._slot or not (self._spec.takes_handles and torch.cuda.is_available()):
            return self._call("receive", {name: tensor.cpu() for name, tensor in bucket.items()})
        gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
        update = {
            "names": list(bucket),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
            "shapes": [list(tensor.shape) for tensor in bucket.values()],
            "ipc_handles": [{gpu: reduce_tensor(tensor)[1]} for tensor in bucket.values()],
        }
        torch.cuda.synchronize()
        self._call("receive_handles", update)

    def play(self, openings: Sequence[Opening]) -> Iterator[tuple[int, Episode]]:
        with self._borrowed() as engine:
            for reference in engine.play.remote(openings):
                yield ray.get(reference)

    def close(self) -> None:
        self._is_closed = True
        self._let_go(self._keeper.give_back)

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._borrowed() as engine:
            return ray.get(engine.call.remote(method, *arguments))

    @contextmanager
    def _borrowed(self) -> Iterator[Any]:
        try:
            yield self._engine or self._borrow()
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            self._let_go(self._keeper.discard)
            raise SamplerLostError from error

    def _borrow(self) -> Any:
        if self._is_closed:
            raise SamplerLostError
        self._engine, _ = ray.get(self._keeper.borrow.remote(repr(self._spec), self._place()))
        engine = self._engine
        ray.get(engine.start_sampler.remote(self._spec))
        return engine

    def _place(self) -> Place:
        """A seat that cannot be placed yet is the demand that an autoscaler sees."""
        if self._slot is None:
            return Place.here(torch.get_num_threads())
        outside_the_job = PlacementGroupSchedulingStrategy(placement_group=None)
        self._seat = ray.remote(Seat).options(**self._slot.options(), scheduling_strategy=outside_the_job).remote()
        return ray.get(self._seat.place.remote(self._slot.threads))

    def _let_go(self, how: Any) -> None:
        engine, seat = self._engine, self._seat
        self._engine = self._seat = None
        if engine:
            with suppress(RayError):
                ray.get(how.remote(engine))
        if seat:
            ray.kill(seat)
