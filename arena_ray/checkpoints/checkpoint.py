"""A trained checkpoint and its base, in a form small enough to send to any node."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from arena_ray.checkpoints.new_tokens import read_updates, with_new_tokens
from arena_ray.checkpoints.trainer_folder import VERLS_ADAPTER, is_checkpoint, saved_steps, unread_weights
from arena_ray.errors import InputError
from arena_ray.methods import METHODS, Full, Method, code_of, identify, method_class
from arena_ray.methods.adapter import ADAPTER_CONFIG
from arena_ray.models.chat import Chat
from arena_ray.models.instruction import Instruction
from arena_ray.models.layout import require_same_function
from arena_ray.models.source import Source, matching, read_json
from arena_ray.models.weights import Weights
from arena_ray.store import older
from arena_ray.store.files import check_format, require_intact
from arena_ray.store.keys import key_of
from arena_ray.updates import Updates
from arena_ray.updates.merge import Merge
from arena_ray.updates.variants import Variant

MANIFEST = "arena.json"


def named_base(folder: Path) -> str | None:
    """The base that a checkpoint says it was tuned from."""
    if (folder / MANIFEST).exists():
        return read_json(folder / MANIFEST)["base"]
    config = read_json(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).exists() else {}
    name = config.get("base_model_name_or_path")
    return f"{name}@{config['revision']}" if name and config.get("revision") else name


@dataclass(frozen=True)
class Checkpoint:
    """Where a trained checkpoint lies, which base it belongs to, and which method wrote it."""

    source: Source
    base: Source
    method_name: str
    method: Method
    manifest: dict[str, Any] = field(default_factory=dict)
    """Empty for a checkpoint that was trained elsewhere."""
    is_planned: bool = False
    """Whether it is a planned run's, which may not exist yet, and so was not opened."""

    @classmethod
    def open(
        cls, name: str, base: str | None = None, data_dir: Path | None = None, fallback: str | None = None
    ) -> "Checkpoint":
        """From one of ours, a peft folder, a model folder or a Hub id. Only the files' content is heeded.

        Its base is `base`, else the one that it names, else `fallback`.
        """
        source = Source.find(name, data_dir)
        folder = source.folder(weights=False)
        if not is_checkpoint(folder) and (steps := saved_steps(folder)):
            folder = steps[max(steps)]
            source = Source(str(folder))
        if (folder / "config.json").exists() and is_checkpoint(adapter := folder / VERLS_ADAPTER):
            source = Source(str(adapter))
            base = str(folder)
            folder = adapter
        manifest = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}
        if manifest:
            check_format(manifest["format"], name)
            method_name = manifest["method"]
            method = method_class(method_name).model_validate(manifest["params"])
        elif (folder / ADAPTER_CONFIG).exists():
            method_name, method = identify(read_json(folder / ADAPTER_CONFIG))
        elif (folder / "config.json").exists():
            method_name = "full"
            method = Full()
        else:
            raise InputError(
                f"{name} is not a checkpoint: it has no {ADAPTER_CONFIG}, no config.json and no checkpoint-N"
            )
        if not (chosen := base or named_base(folder) or fallback):
            raise InputError(f"{name} does not say what it was tuned from: name that model with --base")
        try:
            saved = Source.find(chosen, data_dir)
        except InputError as error:
            raise InputError(f"the base of {name}: {error}" + ("" if base else "; give --base")) from error
        saved.config()
        return cls(source, saved, method_name, method, manifest)

    @property
    def settings(self) -> dict[str, Any]:
        """The method's settings, as far as the checkpoint records them. No default stands in for one that it omits."""
        return {name: value for name, value in self.method.content().items() if name in self.method.model_fields_set}

    @property
    def instruction(self) -> Instruction:
        """What every training row was asked with, as far as the checkpoint records it."""
        return Instruction(**self.manifest.get("instruction", {}))

    @property
    def anchor(self) -> str:
        train = self.manifest.get("train", {})
        if train.get("repair"):
            return "repair"
        return train["anchor"]["kind"] if train.get("anchor") else "none"

    def method_to_continue(self) -> Method:
        """With the settings under which its training can go on. One of ours has them already."""
        if (base := self.base_weights()).vocabulary:
            raise InputError(f"{self.source.location} cannot be trained further, because it changed the vocabulary")
        return self.method if self.manifest else self.method.as_in(self.source, base)

    def has_weights(self) -> bool:
        """Whether its own and its base's are on this node already."""
        return self.source.has_weights() and self.base.has_weights()

    def verify(self, may_be_unchanged: bool = False) -> None:
        """Refuse a checkpoint that is damaged, that cannot be read whole, or that was not made from this base."""
        require_intact(self.source.folder())
        made_from = self.manifest.get("base_digest")
        if made_from and made_from != self.base.digest() and made_from != self.base.digest(older.weight_files):
            raise InputError(f"{self.base.location} does not hold the weights that {self.source.location} came from")
        base = self.base_weights()
        updates = self.updates(base=base)
        if self.manifest:
            return
        self._require_nothing_beside()
        changes = (
            update.delta(base[name if name in base else base.embedding].float()) for name, update in updates.items()
        )
        if not (may_be_unchanged or base.new_rows or any(change.any() for change in changes)):
            hint = (
                ": its lora_alpha is 0, so set it to what it was trained with"
                if self._adapter_config().get("lora_alpha") == 0
                else ""
            )
            raise InputError(f"{self.source.location} changes no weight of {self.base.location}{hint}")

    def _adapter_config(self) -> dict[str, Any]:
        path = self.source.folder(weights=False) / ADAPTER_CONFIG
        return read_json(path) if path.exists() else {}

    def _require_nothing_beside(self) -> None:
        folder = self.source.folder()
        if unread := unread_weights(folder, self.source.files(), self.method.checkpoint_files(folder)):
            raise InputError(
                f"{self.source.location} also holds {', '.join(unread[:4])}, which would be left out of the model: "
                "merge that into the base and give it as --base, or move it away if it is no part of the model"
            )
        if self._adapter_config() and (folder / "config.json").exists():
            require_same_function(self.source.config(), self.base.config())

    def digest(self) -> str:
        """A user's method merges by its own code and settings, so they count as well as the tensors."""
        own = [code_of(self.method_name), self.method.content()] if self.method_name not in METHODS else []
        new_tokens = [tokens.tolist() for tokens, _ in self.base_weights().new_rows.values()]
        return key_of(self.source.digest(self.method.checkpoint_files), self.method_name, *own, *new_tokens)

    def base_weights(self) -> Weights:
        """With the tokens that the checkpoint added. One of ours adds none."""
        base = Weights.of_model(self.base.folder())
        return base if self.manifest or self.is_planned else with_new_tokens(base, self.base, self.source, self.method)

    def updates(self, modules: Collection[str] | None = None, base: Weights | None = None) -> Updates:
        """The update of every weight that training changed, or of the named modules. `base` may be open already."""
        return read_updates(self.method, self.source, base or self.base_weights(), modules)

    def is_tied(self) -> bool:
        """Whether head and embedding are still one."""
        base = self.base_weights()
        return base.tied and self.method.keeps_head_tied(self.source, base.before_training or base)

    def merge(self, variant: Variant, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Merge:
        base = self.base_weights()
        return Merge(base, variant.apply(self.updates(base=base), base), dtype, device, untie=not self.is_tied())

    def accept(self, variant: Variant) -> Variant:
        """The variant as it applies to this checkpoint, once both are known to be good."""
        if (suited := variant.suited(self.method.rotates)) is None:
            raise InputError(f"{variant.name} does not apply to {self.method_name}")
        suited.check(self.base_weights().layout.layers)
        self.verify()
        return suited

    def load_into(self, model: Any, variant: Variant) -> None:
        """`model` may be the language model alone of a base that has more."""
        base = self.base_weights()
        if base.vocabulary:
            model.resize_token_embeddings(base.vocabulary, mean_resizing=False)
        if base.tied and not self.is_tied():
            head = model.get_output_embeddings()
            model.config.tie_word_embeddings = False
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
        tensors = {base.naming.renamed(name): tensor for name, tensor in model.state_dict().items()}
        tensors |= {name: tensors[name].T for name in base.layout.transposed if name in tensors}
        for name in (name for name in base if base.is_needed(name) and not name.endswith("inv_freq")):
            if tuple(getattr(tensors.get(name), "shape", ())) != base.shapes[name]:
                raise InputError(f"the model has no {name} of {base.shapes[name]}: load the plain base, without peft")
        for name, tensor in self.merge(variant, model.dtype):
            if name in tensors:
                tensors[name].copy_(tensor)

    def chat(self) -> Chat:
        """The checkpoint's own tokenizer, template and stop tokens, or the base's if it brings none."""
        if self.source.has_tokenizer():
            return Chat(self.source, self.base, **self.manifest.get("chat", {}))
        folder = self.source.folder(weights=False)
        configs = matching(folder, ("chat_template.json", "tokenizer_config.json"))
        own = [path.read_text(encoding="utf-8") for path in matching(folder, ("chat_template.jinja",))]
        own += [text for path in configs if isinstance(text := read_json(path).get("chat_template"), str)]
        return Chat(self.base, self.base, **{"template": next(iter(own), None)} | self.manifest.get("chat", {}))
