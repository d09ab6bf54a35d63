"""The migration of a sweep that an earlier release stored: its checkpoints, its chosen settings and its search.

Releases up to f3ca4a5 named a run by other formulas. A checkpoint does not record the rows that it was trained on, so
it cannot be renamed from the store alone. It stays where it is, with all that was computed from it, and each of today's
runs asks here whether it was trained before. The formulas below are pinned by `tests/test_released_names.py`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from itertools import product
from typing import Any

from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.store.usage import stored_plan

Content = dict[str, Any]

SAME_RECIPE = 2
"""The recipe of training that computes what those releases did. After a fix raises it, no old checkpoint serves."""
LATER_SETTINGS: Content = {"anchor": None, "quantize": "none", "loss": "tokens"}
LATER_SETTINGS |= {"clip_high": None, "scale_rewards": True, "divisor": "tokens", "ratio": "token"}
LATER_SETTINGS |= {"mask_truncated": False, "importance_correction": "auto", "lag": 0}
"""The training settings that the first release lacked. Each entered a key only where it differed from this value."""
LATER_METHOD_SETTINGS = {"rslora": False, "experts": False, "lr_ratio": 1.0, "prune": True}
ROW_LIMITS = 1024, 4096, 8192
"""The profiles' defaults for `max_length` on a user's file, up to 91fea0e."""


class Migration:
    """Answers for one sweep, from the store as it was before the sweep wrote to it."""

    def __init__(self, store: Store, sweep: str, config: Content, given_lessons: Collection[str]) -> None:
        """`given_lessons` are the settings of `lessons` that the user names. 91fea0e wrote no `near` rows."""
        self._store = store
        self._config = config
        self._checkpoints = set(store.names("checkpoints"))
        self._plan = stored_plan(store, sweep) or {"config": {}, "arenas": []}
        self._used = set() if "near" in given_lessons else set(self._plan.get("uses", ()))
        self._row_counts: dict[str, int] = {}
        self.uses: set[str] = set()
        """The keys that the sweep's next plan must name, so that the same checkpoints are found again."""

    def stored_key(self, run: Content, eval_steps: tuple[int, ...], context: int | None) -> str | None:
        """Returns the key under which all the checkpoints of a run were stored, if they were."""
        if not self._checkpoints:
            return None
        for key in self.earlier_keys(run, context):
            names = [key, *(f"{key}-{step}" for step in eval_steps)]
            if self._checkpoints.issuperset(names):
                return key
        return None

    def earlier_keys(self, run: Content, context: int | None = None) -> Iterator[str]:
        """Yields each key that a release may have given to the run with this content."""
        first, *anchors = run["objective"]
        if run["recipe"] != SAME_RECIPE or len(anchors) > 1:
            return
        settings = _without(run["settings"], LATER_SETTINGS)
        anchor_keys = list(self._text_keys(anchors[0]["distil"])) if anchors else [None]
        for start, anchor in product(self._start_keys(run, context), anchor_keys):
            if "distil" in first:
                yield key_of(1, start, _teaching_key(first["distil"]), anchor, settings, run["seed"])
                continue
            examples = first.get("imitate") or first["sample"]
            sampling = [*first["engine"][:2], first["reward"], *first["engine"][2:]] if "sample" in first else None
            method = _without(run["method"], LATER_METHOD_SETTINGS)
            for limit in self._row_limits(examples, context):
                limited = settings if examples["are_prompts"] else settings | {"max_length": limit}
                parts = [run["base"], _examples_key(examples, limit), run["code"], method, limited, run["seed"]]
                yield key_of(1, *parts, sampling, start, *filter(None, [anchor]))

    def _start_keys(self, run: Content, context: int | None) -> list[str | None]:
        """From f3ca4a5 on, a start was marked if ZeRO took it in bf16, which had rounded it before."""
        start = run["start"]
        if start is None:
            return [None]
        if "checkpoint" not in start:
            keys = list(self.earlier_keys(start, context))
        elif run["settings"].get("repair"):
            keys = [key_of(run["base"], start["checkpoint"])]
        else:
            keys = [start["checkpoint"]]
        was_rounded = run["code"] == "full" and run["settings"]["dtype"] == "bfloat16"
        return [key_of(key, "exact") if was_rounded else key for key in keys]

    def _text_keys(self, page: Content) -> Iterator[str]:
        """Up to 91fea0e, the base's own text had no near rows, and was named after the questions that it avoided."""
        if "page" not in page:
            yield _teaching_key(page)
            return
        yield key_of(1, page["teacher"], page["settings"], page["conversations"])
        settings = {name: value for name, value in page["settings"].items() if name != "near"}
        for questions in self._used:
            key = key_of(1, page["teacher"], settings, questions, True)
            if key in self._used:
                self.uses |= {key, questions}
                yield key

    def _row_limits(self, examples: Content, context: int | None) -> Iterator[int]:
        """A run under an earlier default limit is the same run, if that dropped no row."""
        yield examples["limit"]
        if examples["are_prompts"]:
            return
        for limit in ROW_LIMITS:
            key = _examples_key(examples, limit)
            if key not in self._row_counts:
                table = self._store.read_table(f"examples/{key}.parquet", ["spans"])
                self._row_counts[key] = 0 if table is None else len(table)
            if self._row_counts[key] == examples["count"] and min(limit, context or limit) <= examples["limit"]:
                self.uses.add(key)
                yield limit

    @cached_property
    def chosen_settings(self) -> list[tuple[float, int, set[str]]]:
        """The rates and steps of the stored trials, each with its checkpoints, if the sweep asks for what it did then.

        Pilots chose by another rule up to f3ca4a5. Choosing again could have a finished sweep train another model.
        """

        def asked(config: Content) -> object:
            sft = config.get("sft", {})
            return (
                config.get("methods"),
                config.get("budget"),
                sft.get("lr"),
                sft.get("steps"),
                sft.get("anchor", "none"),
            )

        if asked(self._plan["config"]) != asked(self._config):
            return []
        checkpoints = defaultdict(set)
        for trial in (trial for arena in self._plan["arenas"] for trial in arena["trials"]):
            params = trial["params"]
            rate, steps = (params.get(f"sft_{name}", params.get(name, 0)) for name in ("lr", "steps"))
            checkpoints[rate, steps].add(trial["checkpoints"][0]["key"])
        return [(rate, steps, keys) for (rate, steps), keys in checkpoints.items() if rate]

    def search_choices(self, key: str, key_of_search: Callable[[Content, Content], str]) -> list[Content]:
        """Returns the stored choices of a search. If there are none, those of the sweep's last run may serve.

        They do if it searched the same trials and scored them otherwise. `key_of_search` takes settings and an arena.
        """
        stored = self._store.read_json(f"searches/{key}.json")
        if stored is None and _searched(self._plan["config"]) == _searched(self._config):
            earlier_key = key_of_search(self._plan["config"], self._plan["arenas"][0])
            stored = self._store.read_json(f"searches/{earlier_key}.json")
        return [_with_algorithms(choices) for choices in stored["choices"]] if stored else []


def _without(settings: Content, later: Content) -> Content:
    return {name: value for name, value in settings.items() if name not in later or value != later[name]}


def _teaching_key(page: Content) -> str:
    return key_of(1, page["teacher"], page["settings"], page["conversations"], False)


def _examples_key(examples: Content, limit: int) -> str:
    algorithm = "grpo" if examples["are_prompts"] else "sft"
    return key_of(1, examples["digest"], examples["rendering"], algorithm, limit, *examples["revisions"])


def _searched(config: Content) -> object:
    """Returns the trials that a sweep searches among, in a form that does not depend on a release's defaults."""
    if config.get("search") != "optuna":
        return None
    sft = {name: value for name, value in config["sft"].items() if (name, value) != ("anchor", "none")}
    if sft.get("max_length") in ROW_LIMITS:
        del sft["max_length"]
    algorithms = config["algorithm"] if isinstance(config["algorithm"], list) else [config["algorithm"]]
    grpo = None
    if "grpo" in algorithms:
        turned_off = ("anchor", "none"), ("start", None)
        grpo = {name: value for name, value in config["grpo"].items() if (name, value) not in turned_off}
    return algorithms, config["seed"], config["methods"], sft, grpo, config.get("halving", False)


def _with_algorithms(choices: Content) -> Content:
    """In the first release, a search's training settings had one name for both algorithms."""
    unnamed = {name: value for name, value in choices.items() if "train." in name and " " not in name}
    return choices | {f"{algorithm} {name}": unnamed[name] for name in unnamed for algorithm in ("sft", "grpo")}
