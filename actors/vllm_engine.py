"""vLLM in the actor's own process, taking new weights in place."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from actors.engine import Engine, EngineSetup, Request, Scored
from arena_ray.models.decoder import default_device

CPU_CACHE_BYTES = 2**31


class VllmEngine(Engine):
    takes_disk_form = True

    def __init__(self, setup: EngineSetup) -> None:
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        from vllm import LLM

        self.device, self.dtype = default_device(), getattr(torch, setup.dtype)
        self.max_length = setup.context()
        self._sleeps = setup.shares_gpu and self.device.type == "cuda"
        self._asleep = False
        options: dict[str, Any] = {"gpu_memory_utilization": 0.85}
        if self.device.type == "cpu":
            options = {"enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
            # The CPU's rotary kernel misreads queries that are split into heads, as LFM2's are.
            options["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
        elif self._sleeps:
            options = {
                "gpu_memory_utilization": 0.5,
                "enable_sleep_mode": True,
                "weight_transfer_config": {"backend": "ipc"},
            }
        self._llm = LLM(
            setup.folder,
            dtype=setup.dtype,
            max_model_len=self.max_length,
            hf_overrides=setup.config,
            load_format="dummy",
            skip_tokenizer_init=True,
            language_model_only=True,
            generation_config="vllm",  # no sampling defaults from the model's folder
            logprobs_mode="processed_logprobs",
            max_logprobs=-1,
            distributed_executor_backend="uni",
            disable_log_stats=True,
            **options,
        )
        (self._model,) = self._llm.apply_model(lambda model: model)
        self._names = {name for name, _ in self._model.named_parameters()}
        self._request_ids = count()
        if self._sleeps:
            self._llm.init_weight_transfer_engine({"init_info": {}})

    def sleep(self) -> None:
        super().sleep()
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=2)
            self._asleep = True

    def receive_handles(self, update: dict[str, Any]) -> None:
        """Take tensors that another process holds on this GPU, through vLLM's CUDA IPC transfer."""
        self._llm.update_weights({"update_info": update})
        torch.cuda.synchronize()  # the sender frees them once this returns
        self._missing = set()  # vLLM does not say what they filled; the sender lists every parameter

    def _configured(self) -> Any:
        from vllm.config import set_current_vllm_config

        return set_current_vllm_config(self._llm.llm_engine.vllm_config)

    def _begin_load(self) -> set[str]:
        from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

        if self._asleep:
            self._llm.wake_up(["weights"])
        if self._sleeps:
            self._llm.start_weight_update()
        else:
            with self._configured():
                initialize_layerwise_reload(self._model)
        return set(self._names)

    def _receive(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        with self._configured():
            return set(self._model.load_weights(tensors))

    def _end_load(self) -> None:
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

        model_config = self._llm.llm_engine.model_config
        if self._sleeps:
            self._llm.finish_weight_update()
        else:
            with self._configured():
                finalize_layerwise_reload(self._model, model_config)
        if self.device.type == "cpu":
            self._pack_for_the_cpu(model_config.hf_text_config.tie_word_embeddings)
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up()
            self._asleep = False
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept the prefix cache of the old weights")

    def _pack_for_the_cpu(self, tied: bool) -> None:
        """Its kernels take packed weights. A reload does not pack a tied head, or a layer's experts, again."""
        if tied:
            head = getattr(self._model, "language_model", self._model).lm_head
            head.quant_method.process_weights_after_loading(head)
        for layer in self._model.modules():
            if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
                kernel.fused_experts.process_weights_after_loading(layer)

    def _stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Sequence[int], Sequence[float]]]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine, indices = self._llm.llm_engine, {}
        for index, request in enumerate(requests):
            sampling = SamplingParams(
                temperature=request.temperature,
                top_p=1.0,
                top_k=0,
                min_p=0.0,
                repetition_penalty=1.0,
                seed=request.seed,
                max_tokens=request.max_tokens,
                stop_token_ids=list(request.stop),
                ignore_eos=True,
                logprobs=0,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            name = str(next(self._request_ids))
            indices[name] = index
            engine.add_request(name, {"prompt_token_ids": list(request.prompt)}, sampling)
        while engine.has_unfinished_requests():
            for output in engine.step():
                if output.finished and output.request_id in indices:
                    (reply,) = output.outputs
                    yield indices[output.request_id], reply.token_ids, _chosen(reply.logprobs, reply.token_ids)

    def _score(self, sequences: Sequence[Sequence[int]], starts: Sequence[int], top_k: int) -> list[Scored]:
        from vllm import SamplingParams

        top_k = min(top_k, self._llm.llm_engine.model_config.get_vocab_size())
        sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=top_k or 1, detokenize=False)
        outputs = self._llm.generate([{"prompt_token_ids": list(x)} for x in sequences], sampling, use_tqdm=False)
        scores = []
        for output, start in zip(outputs, starts, strict=True):
            rows, tokens = output.prompt_logprobs[start:], output.prompt_token_ids[start:]
            # Not by its rank, which is 2 for both tokens of a tie.
            greedy = all(
                row[x].logprob >= max(y.logprob for y in row.values()) for row, x in zip(rows, tokens, strict=True)
            )
            scores.append(Scored(_chosen(rows, tokens), greedy, _top(rows, top_k) if top_k else None))
        return scores


def _chosen(candidates: Sequence[Any], tokens: Sequence[int]) -> list[float]:
    return [row[token].logprob for row, token in zip(candidates, tokens, strict=True)]


def _top(candidates: Sequence[Any], k: int) -> tuple[Tensor, Tensor]:
    """Each row also holds the token that was given, however unlikely."""
    tokens = [sorted(row, key=lambda token, row=row: -row[token].logprob)[:k] for row in candidates]  # type: ignore[misc]
    logprobs = [[row[token].logprob for token in kept] for row, kept in zip(candidates, tokens, strict=True)]
    return torch.tensor(tokens), torch.tensor(logprobs)
