"""The hardware that a sweep will run on, and what each kind of GPU can do."""

import re
from dataclasses import dataclass, replace

import torch

GIB = 2**30


@dataclass(frozen=True)
class Card:
    """A kind of GPU. Its rates are its maker's, for dense products."""

    name: str
    memory: int
    """The bytes that CUDA can hand out."""
    bf16_flops: float | None
    """None for a card before Ampere, which has no bf16."""
    fp32_flops: float
    bandwidth: float
    """The bytes that its memory moves in a second."""
    is_listed: bool = True
    """If not, its rates are those of a modest card."""

    @property
    def dtype(self) -> str:
        """The fastest dtype that is safe on it. Models that were trained in bf16 can overflow in fp16."""
        return "bfloat16" if self.bf16_flops else "float32"

    def flops(self, dtype: str) -> float:
        return self.bf16_flops if self.bf16_flops and dtype != "float32" else self.fp32_flops


H100 = Card("H100", 79 * GIB, 989e12, 67e12, 3.35e12)
A10G = Card("A10G", 22 * GIB, 70e12, 31e12, 0.6e12)
CARDS = (
    Card("B200", 178 * GIB, 2250e12, 75e12, 8e12),
    Card("H200", 139 * GIB, 989e12, 67e12, 4.8e12),
    Card("H100 PCIe", 79 * GIB, 756e12, 51e12, 2e12),
    H100,
    Card("A100", 79 * GIB, 312e12, 19.5e12, 1.55e12),
    Card("L40S", 44 * GIB, 362e12, 92e12, 0.86e12),
    Card("L4", 22 * GIB, 121e12, 30e12, 0.3e12),
    A10G,
    Card("RTX 5090", 31 * GIB, 209e12, 105e12, 1.79e12),
    Card("RTX 4090", 23 * GIB, 165e12, 83e12, 1e12),
    Card("RTX 3090", 23 * GIB, 71e12, 36e12, 0.94e12),
    Card("V100", 31 * GIB, None, 15.7e12, 0.9e12),
    Card("T4", 14 * GIB, None, 8.1e12, 0.32e12),
)


@dataclass(frozen=True)
class Hardware:
    """What this machine has, or the cluster that it is part of."""

    gpus: int = 0
    """On a cluster, this includes the GPUs that its autoscaler may add."""
    card: Card | None = None
    """The smallest of them. It is None if a cluster does not say which cards it has."""
    is_cluster: bool = False
    cpu_has_bf16: bool = False
    """Whether a machine with no GPU multiplies in bf16, which is then twice as fast as fp32."""


def card_named(name: str) -> Card | None:
    """Returns the listed card that CUDA or Ray calls so, such as `NVIDIA H100 80GB HBM3` or `GeForce-RTX-4090`."""
    words = name.replace("-", " ")
    return next((card for card in CARDS if re.search(rf"\b{card.name}\b", words)), None)


def this_machine() -> Hardware:
    """It only asks CUDA's driver, and so takes none of a GPU's memory."""
    if not torch.cuda.is_available():
        abilities = torch.cpu.get_capabilities()
        return Hardware(cpu_has_bf16=any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16")))
    cards = [_local_card(index) for index in range(torch.cuda.device_count())]
    return Hardware(len(cards), min(cards, key=lambda card: card.memory))


def _local_card(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    card = card_named(properties.name)
    if card is None:
        card = replace(A10G, bf16_flops=A10G.bf16_flops if properties.major >= 8 else None, is_listed=False)
    return replace(card, name=properties.name, memory=properties.total_memory)


def free_bytes() -> int:
    """Returns what this process can still allocate on its GPU, with what torch has cached for it."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
