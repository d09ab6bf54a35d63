"""What a sweep would run and cost. It loads no weights, and goes on without data that is out of reach."""

from typing import Any

from arena_ray.config.grid import Candidate
from arena_ray.planning.planner import Planner
from arena_ray.planning.rates import Rates
from arena_ray.planning.trial import Trial, suited
from arena_ray.tasks.hub import UnreachableError
from arena_ray.training import memory
from arena_ray.training.examples import length_limit
from arena_ray.training.settings import Grpo

GPU_BYTES = 79 * 2**30
CHARACTERS_A_TOKEN = 3.5
REPLY_SHARE = 0.5

ASSUMPTIONS = [
    f"a GPU has {GPU_BYTES >> 30} GiB",
    f"a token is {CHARACTERS_A_TOKEN} characters, and a reply takes {REPLY_SHARE:.0%} of its limit",
    "a token costs 4 FLOP a parameter to train an adapter, 6 to train every weight, and 2 to generate",
    "memory is the least that a step needs, with every layer recomputed",
    "disk counts checkpoints, at 4 bytes a trainable parameter, and generated text",
]


class Estimate:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._rows: dict[int, tuple[int, float]] = {}
        dtypes = {candidate.train.dtype for candidate in planner.candidates}
        self._rates = {dtype: Rates.load(planner.store, planner.sweep, dtype) for dtype in sorted(dtypes)}
        self.warnings: dict[str, None] = {}

    def of_sweep(self) -> dict[str, Any]:
        planner, sweep = self._planner, self._planner.sweep
        trials = [self._of_candidate(candidate) for candidate in planner.candidates]
        if planner.searches:
            self._warn(
                f"a search runs {sweep.trials} trials; the totals are so many times the mean of the corners listed"
            )
        scale = (sweep.trials or 0) / len(trials) if planner.searches else 1
        if sweep.checkpoints:
            self._warn(f"{len(sweep.checkpoints)} checkpoints from elsewhere are scored too, and are not counted here")
        totals = {
            name: None if None in (values := [trial[name] for trial in trials]) else scale * sum(values)
            for name in ("points", "stored_points", "train_tokens", "generated_tokens", "disk_bytes", "gpu_hours")
        }
        about = {"sweep": sweep.name, "profile": planner.config.profile, "storage": planner.store.uri}
        assumptions = [*dict.fromkeys(map(str, self._rates.values())), *ASSUMPTIONS]
        return about | {"trials": trials, "totals": totals, "warnings": list(self.warnings), "assumptions": assumptions}

    def _warn(self, text: str) -> None:
        self.warnings[text] = None

    def _of_candidate(self, candidate: Candidate) -> dict[str, Any]:
        planner, subject = self._planner, candidate.subject
        count, variants = planner.count(subject.model, candidate.method), suited(planner.variants, candidate.method)
        for name in {variant.name for variant in planner.variants} - {variant.name for variant in variants}:
            self._warn(f"{name} does not apply to {candidate.method_name}, and is left out")
        points = len(variants) + len(set(candidate.train.eval_steps))
        found = subject.content() | {
            "method": candidate.method_name,
            "params": candidate.params,
            "label": candidate.label,
        }
        found |= {"trainable_params": count, "points": points, "memory_per_gpu_bytes": self._memory(candidate, count)}
        found |= dict.fromkeys(
            ("trained", "stored_points", "steps", "train_tokens", "generated_tokens", "disk_bytes", "gpu_hours")
        )
        if not any(text.startswith(f"{subject.domain}: ") for text in self.warnings):
            try:
                found |= self._cost(candidate, count, points) | self._stored(candidate)
            except UnreachableError as error:
                self._warn(f"{subject.domain}: tokens, hours and what is stored are unknown, as {error}")
        return found

    def _memory(self, candidate: Candidate, count: int) -> int:
        resources, train = self._planner.sweep.resources, candidate.train
        architecture = self._planner.inputs.architecture(candidate.subject.model)
        workers = resources.workers if isinstance(resources.workers, int) else resources.workers[1]
        tokens = max(train.micro_batch_tokens, length_limit(train) + getattr(train, "max_response_tokens", 0))
        zero = resources.zero if candidate.method.whole_model else 0
        needs = memory.footprint(architecture, candidate.method, train, count, tokens, zero, workers)
        needed = needs.least + memory.SLACK_BYTES if resources.gpu else needs.least - memory.LOGITS_BYTES
        if isinstance(train, Grpo) and resources.gpu:  # while it samples, the engine takes half of the GPU
            needed = max(needed, needs.state + GPU_BYTES // 2)
        if resources.gpu and needed > GPU_BYTES:
            self._warn(
                f"{candidate.label} will not fit: it needs {needed >> 30} GiB on each GPU; use more workers and zero: 3"
            )
        return needed

    def _cost(self, candidate: Candidate, count: int, points: int) -> dict[str, Any]:
        inputs, subject, train = self._planner.inputs, candidate.subject, candidate.train
        data = inputs.training_set(subject.domain, train)
        if id(data) not in self._rows:
            sizes = [sum(len(message.content) for message in row.messages) for row in data.rows]
            self._rows[id(data)] = len(sizes), sum(sizes) / len(sizes) / CHARACTERS_A_TOKEN
        rows, row_tokens = self._rows[id(data)]
        steps = train.total_steps(rows)
        sampled = (
            steps * train.batch_size * train.group_size * train.max_response_tokens * REPLY_SHARE
            if isinstance(train, Grpo)
            else 0
        )
        trained = steps * train.batch_size * row_tokens + sampled
        benchmarks = [benchmark for group in inputs.benchmarks(subject.domain).values() for benchmark in group]
        replies = points * sum(
            len(x.questions) * x.samples * x.max_tokens * REPLY_SHARE for x in benchmarks if x.grader
        )
        rates, cost = self._rates[train.dtype], 6 if candidate.method.whole_model else 4
        seconds_a_parameter = cost * trained / rates.training_flops + 2 * (sampled + replies) / rates.generation_flops
        return {
            "steps": steps,
            "train_tokens": round(trained),
            "generated_tokens": round(sampled + replies),
            "disk_bytes": round(4 * count * (1 + len(train.eval_steps)) + replies * CHARACTERS_A_TOKEN),
            "gpu_hours": inputs.architecture(subject.model).parameters * seconds_a_parameter / 3600,
        }

    def _stored(self, candidate: Candidate) -> dict[str, Any]:
        planner, model = self._planner, candidate.subject.model
        if planner.store.read_json("store.json") is None:
            return {"trained": False, "stored_points": 0}
        if not planner.inputs.source(model).has_weights():
            self._warn(f"the weights of {model} are not on this machine, so what is stored for it is unknown")
            return {}
        trial: Trial = planner.add(candidate)
        trained = trial.job is not None and trial.job.is_done()
        scored = sum(planner.arenas[trial.arena].is_scored(planner.store, x) for x in trial.points) if trained else 0
        return {"trained": trained, "stored_points": scored}
