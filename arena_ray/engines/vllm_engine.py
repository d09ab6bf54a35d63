"""vLLM in the caller's own process, taking new weights in place. On several GPUs, it starts a worker for each."""

import gc
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from arena_ray.engines import vllm_weights
from arena_ray.engines.engine import Ended, Engine, EngineSetup, Request, Scored
from arena_ray.engines.memory import vllm_sizes
from arena_ray.models.decoder import default_device
from arena_ray.models.layout import ModelLayout
from arena_ray.models.source import read_json
from arena_ray.models.weights import BUCKET_BYTES, buckets

CPU_CACHE_BYTES = 2**31
MOST_ASKED_TOKENS = 128  # vLLM's limit on `logprob_token_ids`

FIXED_OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "generation_config": "vllm",  # no sampling defaults from the model's folder
    "logprobs_mode": "processed_logprobs",
    "max_logprobs": -1,
}
PARALLEL_OPTIONS = {"distributed_executor_backend", "tensor_parallel_size", "pipeline_parallel_size"}
"""They follow from `resources.engine_gpus`."""
OWN_OPTIONS = {*FIXED_OPTIONS, "model", "dtype", "max_model_len", "hf_overrides", "hf_token", "enable_sleep_mode"}
"""A user may not set these."""
SIZING_OPTIONS = {
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens"),
    *("enforce_eager", "compilation_config", "enable_prefix_caching", "enable_chunked_prefill"),
}
"""They change an engine's memory and speed. Any other may change its replies."""

T = TypeVar("T")
Candidates = dict[int, Any]
"""vLLM's log-probabilities of some tokens at one position."""


class VllmEngine(Engine):
    """Starts vLLM with no weights, and drives its scheduler a step at a time."""

    takes_disk_form = True

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__()
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork would inherit CUDA's state and our threads
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        from vllm import LLM

        self.device = default_device()
        self.dtype = getattr(torch, setup.dtype)
        self.max_length = setup.context()
        self._sleeps = self.device.type == "cuda"
        self._workers = setup.gpus
        self._takes_handles = self._sleeps and setup.takes_handles
        self._asleep = False
        self._llm = LLM(
            setup.folder,
            dtype=setup.dtype,
            max_model_len=self.max_length,
            hf_overrides=setup.config,
            tensor_parallel_size=setup.gpus,
            distributed_executor_backend="uni" if setup.gpus == 1 else "mp",
            **FIXED_OPTIONS | {"disable_log_stats": True} | self._for_the_device(setup) | setup.options,
        )
        self._names = self._on_workers(vllm_weights.parameter_names)
        self._on_workers(vllm_weights.silence_false_alarms)
        if self._takes_handles:
            self._llm.init_weight_transfer_engine({"init_info": {}})

    def _on_workers(self, function: Callable[..., T], *arguments: Any) -> T:
        """Returns the first worker's result."""
        return self._llm.collective_rpc(function, args=arguments)[0]

    def _for_the_device(self, setup: EngineSetup) -> dict[str, Any]:
        layout = ModelLayout.of_config(read_json(Path(setup.folder, "config.json")))
        if self.device.type == "cpu":
            return {
                "enforce_eager": True,
                "kv_cache_memory_bytes": CPU_CACHE_BYTES,
                # The CPU's rotary kernel misreads queries that are split into heads, as LFM2's are.
                "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},
                # A seeded request fails on a CPU if its prompt is read in chunks. A hybrid's cache needs them.
                "enable_chunked_prefill": bool(layout.unpackable),
            }
        torch.cuda.empty_cache()
        free, card = torch.cuda.mem_get_info()
        options = vllm_sizes(layout, self.dtype.itemsize, card, free, setup.trainer_bytes, setup.gpus)
        options["enable_sleep_mode"] = True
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
        del self._llm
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

    def _begin_load(self) -> set[str]:
        if self._asleep:
            torch.cuda.empty_cache()  # of what a trainer in this process has freed
            self._llm.wake_up(["weights"])
        if self._takes_handles:
            self._llm.start_weight_update()
        else:
            self._on_workers(vllm_weights.begin)
        return set(self._names)

    def _receive(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        if self._workers == 1:
            return self._on_workers(vllm_weights.receive, tensors)
        filled = set()
        for bucket in buckets(tensors, BUCKET_BYTES):
            copies = {name: tensor.to(self.device, copy=True) for name, tensor in bucket.items()}
            handles = [bytes(ForkingPickler.dumps(copies)) for _ in range(self._workers)]
            filled |= self._on_workers(vllm_weights.receive_shared, handles)
        return filled

    def _end_load(self) -> None:
        if self._takes_handles:
            self._llm.finish_weight_update()
        else:
            self._on_workers(vllm_weights.end)
        if self.device.type == "cpu":
            self._on_workers(vllm_weights.pack_for_the_cpu)
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up()
            self._asleep = False
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept the prefix cache of the old weights")

    def _submit(self, ticket: int, request: Request) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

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
        self._llm.llm_engine.add_request(str(ticket), {"prompt_token_ids": list(request.prompt)}, sampling)

    def _step(self) -> list[Ended]:
        replies = [(output.request_id, output.outputs[0]) for output in self._llm.llm_engine.step() if output.finished]
        return [(int(name), reply.token_ids, _chosen(reply.logprobs, reply.token_ids)) for name, reply in replies]

    def _cancel(self, tickets: Sequence[int]) -> None:
        self._llm.llm_engine.abort_request(list(map(str, tickets)))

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
