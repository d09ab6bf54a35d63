"""What each of vLLM's workers does to take new weights in place. An engine on one GPU has one, in its own process."""

import logging
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def parameter_names(worker: Any) -> set[str]:
    return {name for name, _ in worker.get_model().named_parameters()}


def silence_false_alarms(worker: Any) -> None:
    """Each reload warns of the layers that were sent nothing, such as rotary tables and a tied head.

    Those need nothing. The engine itself refuses a load that leaves a parameter unfilled.
    """
    logger = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
    logger.addFilter(lambda record: "Failed to load weights" not in record.getMessage())


def begin(worker: Any) -> None:
    from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

    with _configured(worker):
        initialize_layerwise_reload(worker.get_model())


def receive(worker: Any, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
    """Returns the names of the parameters that the tensors filled. Of a layer that is split, it keeps its share."""
    with _configured(worker):
        return set(worker.get_model().load_weights(tensors))


def receive_shared(worker: Any, buckets: Sequence[bytes]) -> set[str]:
    """Takes tensors that lie in the engine's own process. Each worker has its own pickle of their handles."""
    bucket = pickle.loads(buckets[worker.rank])
    copies = [(name, tensor.to(worker.device, copy=True)) for name, tensor in bucket.items()]
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # the sender frees them once this returns
    return receive(worker, copies)


def end(worker: Any) -> None:
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

    with _configured(worker):
        finalize_layerwise_reload(worker.get_model(), worker.model_config)


def pack_for_the_cpu(worker: Any) -> None:
    """Its kernels take packed weights. A reload does not pack a tied head, or a layer's experts, again."""
    model = worker.get_model()
    if worker.model_config.hf_text_config.tie_word_embeddings:
        head = getattr(model, "language_model", model).lm_head
        head.quant_method.process_weights_after_loading(head)
    for layer in model.modules():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(layer)


def _configured(worker: Any) -> Any:
    from vllm.config import set_current_vllm_config

    return set_current_vllm_config(worker.vllm_config)
