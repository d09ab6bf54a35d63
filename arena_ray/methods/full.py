"""Full fine-tuning. Its checkpoint is a whole model, so it gives its own answer wherever an adapter is assumed."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from arena_ray.errors import InputError
from arena_ray.methods.method import Method
from arena_ray.models.layout import Linear, ModelLayout, require_same_function
from arena_ray.models.source import Source, model_files
from arena_ray.models.weights import COMPUTED, Weights, checked, save_config, save_model
from arena_ray.updates import Dense, Updates


class Full(Method):
    """Full fine-tuning, which trains every weight."""

    target_modules: None = None

    rates: ClassVar[dict[str, float]] = {"sft": 5e-5, "grpo": 1e-6}
    usual_rate = 4e-5
    flops_per_weight = 6
    syncs_whole_model = True
    elastic = False  # restarting a whole model at every change of size would cost more than it gains

    def attach(self, model: nn.Module, modules: list[str]) -> None:
        for part in (model.get_decoder(), model.get_output_embeddings()):  # type: ignore[operator]
            part.requires_grad_(True)

    def count(self, layout: ModelLayout) -> int:
        return layout.parameters

    def weights_dtype(self, asked: str) -> str:
        return "float32"

    def zero_stage(self, asked: int) -> int:
        return asked

    def saved_bytes(self, linear: Linear, tokens: int, width: int) -> int:
        return tokens * linear.inputs * width

    def extra_gradient_bytes(self, layout: ModelLayout) -> int:
        """A chunk's gradient, the fp32 sum of all chunks', and its cast."""
        return 12 * layout.head_size

    def write_checkpoint(
        self, model: nn.Module, trained: Iterable[tuple[str, Tensor]], base: Source, folder: Path
    ) -> None:
        weights = Weights.of_model(base.folder())
        save_model(weights.on_disk(weights.completed(checked(trained, weights.shapes))), folder)
        save_config(base, "float32", weights.tied, folder)

    def checkpoint_files(self, folder: Path) -> list[Path]:
        return model_files(folder)

    def read_checkpoint(self, source: Source, base: Weights, modules: Collection[str] | None = None) -> Updates:
        tuned = _fitting_weights(source, base)
        names = [*base, base.head] if base.tied and not tuned.tied else list(base)
        chosen = [name for name in names if modules is None or name.rpartition(".")[0] in modules]
        return {name: Dense.stored(tuned, name) for name in chosen if name in tuned and not name.endswith(COMPUTED)}

    def keeps_head_tied(self, source: Source, base: Weights) -> bool:
        return Weights.of_model(source.folder(), base.layout).tied

    def stored_vocabulary(self, source: Source, base: Weights) -> dict[str, Tensor]:
        tuned = Weights.of_model(source.folder(), base.layout)
        return {name: tuned[name] for name in (base.embedding, base.head) if name in tuned}

    def count_in_checkpoint(self, source: Source, layout: ModelLayout) -> int:
        return layout.parameters

    def as_in(self, source: Source, base: Weights) -> "Full":
        return self

    def start_from(self, model: Any, source: Source, base: Weights) -> None:
        tuned = Weights.of_model(source.folder(), base.layout)
        if base.tied and not tuned.tied:
            raise InputError(
                f"{source.location} has an untied output head and its base a tied one, so it cannot be trained further"
            )
        for name, parameter in model.named_parameters():
            if name in tuned:
                parameter.data.copy_(tuned[name])


def _fitting_weights(source: Source, base: Weights) -> Weights:
    require_same_function(source.config(), base.layout.config)
    tuned = Weights.of_model(source.folder(), base.layout)
    for name in sorted({*base, *tuned}):
        expected = base.shapes.get(name)
        tuned_shape = tuned.shapes.get(name)
        if expected != tuned_shape and (tuned_shape or base.is_needed(name)) and not name.endswith(COMPUTED):
            raise InputError(f"the base does not fit: its {name} is {expected}, the checkpoint's {tuned_shape}")
    return tuned
