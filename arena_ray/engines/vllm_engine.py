"""vLLM in the actor's own process, taking new weights in place."""

import gc
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from arena_ray.engines.engine import Engine, EngineSetup, Request, Scored
from arena_ray.engines.memory import vllm_sizes
from arena_ray.models.decoder import default_device
from arena_ray.models.layout import ModelLayout
from arena_ray.models.source import read_json

CPU_CACHE_BYTES = 2**31
MOST_ASKED_TOKENS = 128  # vLLM's limit on `logprob_token_ids`

FIXED_OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "generation_config": "vllm",  # no sampling defaults from the model's folder
    "logprobs_mode": "processed_logprobs",
    "max_logprobs": -1,
    "distributed_executor_backend": "uni",
    "tensor_parallel_size": 1,
}
OWN_OPTIONS = {*FIXED_OPTIONS, "model", "dtype", "max_model_len", "hf_overrides", "hf_token", "enable_sleep_mode"}
"""A user may not set these."""
SIZING_OPTIONS = {
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens"),
    *("enforce_eager", "compilation_config", "enable_prefix_caching", "enable_chunked_prefill"),
}
"""They change an engine's memory and speed. Any other may change its replies."""

Candidates = dict[int, Any]
"""vLLM's log-probabilities of some tokens at one position."""


class VllmEngine(Engine):
    takes_disk_form = True

    def __init__(self, setup: EngineSetup) -> None:
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        from vllm import LLM

        self.device = default_device()
        self.dtype = getattr(torch, setup.dtype)
        self.max_length = setup.context()
        self._sleeps = self.device.type == "cuda"
        self._takes_handles = self._sleeps and setup.takes_handles
        self._asleep = False
        self._llm = LLM(
            setup.folder,
            dtype=setup.dtype,
            max_model_len=self.max_length,
            hf_overrides=setup.config,
            **FIXED_OPTIONS | {"disable_log_stats": True} | self._for_the_device(setup) | setup.options,
        )
        (self._model,) = self._llm.apply_model(lambda model: model)
        self._names = {name for name, _ in self._model.named_parameters()}
        self._request_ids = count()
        if self._takes_handles:
            self._llm.init_weight_transfer_engine({"init_info": {}})

    def _for_the_device(self, setup: EngineSetup) -> dict[str, Any]:
        if self.device.type == "cpu":
            # The CPU's rotary kernel misreads queries that are split into heads, as LFM2's are.
            kernels = {"custom_ops": ["all", "-rotary_embedding"]}
            return {"enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES, "compilation_config": kernels}
        layout = ModelLayout.of_config(read_json(Path(setup.folder, "config.json")))
        torch.cuda.empty_cache()
        free, card = torch.cuda.mem_get_info()
        options = vllm_sizes(layout, self.dtype.itemsize, card, free, setup.trainer_bytes) | {"enable_sleep_mode": True}
        if self._takes_handles:
            options["weight_transfer_config"] = {"backend": "ipc"}
        return options

    def close(self) -> None:
        """vLLM freezes the heap as it starts, so dropping it without a shutdown frees nothing."""
        from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

        super().sleep()
        if self._asleep:  # or its allocator would release the same memory a second time
            gc.collect()
            torch.cuda.empty_cache()
            self._llm.wake_up()
        LAYERWISE_INFO.clear()  # what it records for a reload keeps every layer alive
        self._llm.llm_engine.engine_core.shutdown()
        del self._model, self._llm
        gc.collect()
        torch.cuda.empty_cache()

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
            torch.cuda.empty_cache()  # of what a trainer in this process has freed
            self._llm.wake_up(["weights"])
        if self._takes_handles:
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
        if self._takes_handles:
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
        if top_k := min(top_k, self._llm.llm_engine.model_config.get_vocab_size()):
            outputs = self._read([(sequence, {"prompt_logprobs": top_k}) for sequence in sequences])
            tables = [output.prompt_logprobs[start:] for output, start in zip(outputs, starts, strict=True)]
        else:
            tables = self._read_stems(sequences, starts)
        scores = []
        for sequence, start, rows in zip(sequences, starts, tables, strict=True):
            chosen = _chosen(rows, sequence[start:])
            # Not by its rank, which is 2 for both tokens of a tie.
            greedy = all(own >= max(x.logprob for x in row.values()) for row, own in zip(rows, chosen, strict=True))
            scores.append(Scored(chosen, greedy, _top(rows, top_k) if top_k else None))
        return scores

    def _read_stems(self, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> list[list[Candidates]]:
        """Sequences that differ only in their last token, as lettered options do, are read as one.

        If that token is all that is scored, the prefix cache serves too. `prompt_logprobs` would turn it off.
        """
        endings = defaultdict(set)
        requests: list[Any] = []
        places: dict[Any, int] = {}
        for sequence, start in zip(sequences, starts, strict=True):
            endings[tuple(sequence[:-1]), start].add(sequence[-1])
        for (stem, start), tokens in endings.items():
            for first in range(0, len(tokens), MOST_ASKED_TOKENS):
                asked = sorted(tokens)[first : first + MOST_ASKED_TOKENS]
                places |= {((*stem, token), start): len(requests) for token in asked}
                requests.append(
                    (stem, {"logprob_token_ids": asked, "prompt_logprobs": 1 if start < len(stem) else None})
                )
        outputs = self._read(requests)
        tables = []
        for sequence, start in zip(sequences, starts, strict=True):
            output = outputs[places[tuple(sequence), start]]
            rows = [*(output.prompt_logprobs or ())[start:], *output.outputs[0].logprobs]
            tables.append(rows[: len(sequence) - start])
        return tables

    def _read(self, requests: Sequence[tuple[Sequence[int], dict[str, Any]]]) -> list[Any]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": list(tokens)} for tokens, _ in requests]
        sampling = [SamplingParams(temperature=0, max_tokens=1, detokenize=False, **asked) for _, asked in requests]
        return self._llm.generate(prompts, sampling, use_tqdm=False)


def _chosen(candidates: Sequence[Candidates], tokens: Sequence[int]) -> list[float]:
    return [row[token].logprob for row, token in zip(candidates, tokens, strict=True)]


def _top(candidates: Sequence[Candidates], k: int) -> tuple[Tensor, Tensor]:
    """Each row also holds the token that was given, however unlikely."""
    tokens = [sorted(row, key=lambda token, row=row: -row[token].logprob)[:k] for row in candidates]  # type: ignore[misc]
    logprobs = [[row[token].logprob for token in kept] for row, kept in zip(candidates, tokens, strict=True)]
    return torch.tensor(tokens), torch.tensor(logprobs)
