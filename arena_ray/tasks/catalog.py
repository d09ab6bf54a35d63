"""The shipped training sets and benchmarks."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from arena_ray.models.message import Message
from arena_ray.tasks import bbh, release_turns, synthetic
from arena_ray.tasks.files import read_rows
from arena_ray.tasks.hub import Hub, HubReader
from arena_ray.tasks.row import Row
from arena_ray.tasks.suite import everyday, facts, instructions, puzzles

REASON = "{prompt}\nPlease reason step by step, and put your final answer within \\boxed{}."
PICK = "{prompt}\nGive the letter of the right answer."
BRIEFLY = "{prompt} Answer in one short sentence."
SHORT_ANSWER = 'Answer this question as briefly as you can, and start with "The answer is".\nQuestion: {prompt}'
PUBMEDQA = (
    "{}\n\nUsing the above document as a reference, please review the following question "
    "and choose the option you find most appropriate.\n{}"
)
"""As the m1 suite has it, which the paper reads."""


@dataclass(frozen=True)
class Entry:
    """A shipped task: where its rows come from, and how they are asked and graded."""

    source: Callable[[HubReader], Iterable[Row]]
    grader: str | None
    prompt: str | None = None
    local: Callable[[Path], Iterable[Row] | None] = lambda data_dir: None
    """Finds it in a data folder that holds it in its authors' layout."""
    complete: Callable[[Iterable[Row]], Iterable[Row]] = lambda rows: rows
    max_tokens: int = 8192
    samples: int = 1
    temperature: float = 0.0
    stratum: str | None = None
    bare_for_base: bool = False
    synthetic: bool = False
    limit: int | None = None
    """How many of its questions are asked, unless a sweep asks for more or fewer."""
    release_turn: Callable[[Row], Message] | None = None
    """How the paper's release asks a row's question."""


def _file(pattern: str) -> Callable[[Path], Iterable[Row] | None]:
    return lambda data_dir: next(map(read_rows, sorted(data_dir.glob(pattern))), None)


def _built_in(make: Callable[[], Iterator[dict[str, Any]]], grader: str, prompt: str | None, max_tokens: int) -> Entry:
    return Entry(
        lambda read: (Row(cells, "built-in") for cells in make()), grader, prompt, max_tokens=max_tokens, synthetic=True
    )


_LARGE_SUITE = {
    "facts": _built_in(facts.rows, "short_answer", BRIEFLY, 32),
    "instructions": _built_in(instructions.rows, "instruction", None, 64),
    "puzzles": _built_in(puzzles.rows, "short_answer", BRIEFLY, 32),
}


def _math(hub: Hub, folder: str, question: str = "{prompt}", **decoding: Any) -> Entry:
    prompt = REASON.replace("{prompt}", question)
    local = _file(f"math/{folder}/test.jsonl")
    return Entry(hub.rows, "math", prompt, local, release_turn=release_turns.mathematics, **decoding)


def _competition(hub: Hub, folder: str) -> Entry:
    return _math(hub, folder, samples=16, temperature=0.6)


def _medical(key: str, pattern: str | None = None) -> Entry:
    hub = Hub("UCSC-VLAA/m1_eval_data", file="m1_eval_data.json", key=key)

    def rows(read: HubReader) -> Iterator[Row]:  # the suite's own `prompt` already lists the options
        return (Row({x: row.first(x) for x in ("question", "options", "answer_idx")}, row.origin) for row in read(hub))

    return Entry(
        rows, "choice", REASON, _file(f"medical/{pattern or key + '.jsonl'}"), release_turn=release_turns.medicine
    )


def _pubmedqa(data_dir: Path) -> Iterator[Row] | None:
    if not (path := data_dir / "medical/pubmedqa/ori_pqal.json").exists():
        return None
    return (
        Row(
            {
                "question": PUBMEDQA.format(" ".join(article["CONTEXTS"]), article["QUESTION"]),
                "options": {"A": "yes", "B": "no", "C": "maybe"},
                "answer": article["final_decision"],
            },
            f"{path}, {key}",
        )
        for key, article in json.loads(path.read_bytes()).items()
    )


def _worked_sums(rows: Iterable[Row]) -> Iterator[Row]:
    """ASDiv's problems whose formula is plain arithmetic, such as `2*9+3=21`. That formula is the reply."""
    for row in rows:
        if equation := re.fullmatch(r"[-+*/()\d. ]+= *([\d.]+)", row.first("formula").strip()):
            question = f"{row.first('body')} {row.first('question')}"
            yield Row({"question": question, "response": equation[0], "answer": equation[1]}, row.origin)


def _arena_data(name: str, grader: str) -> Entry:
    file = f"data/{name}/train.parquet"
    return Entry(Hub("SphereLab/PEFTArena-data", file=file).rows, grader, local=_file(file))


TRAINING_SETS: dict[str, Entry] = {
    "word_problems": _built_in(partial(synthetic.word_problems, False), "math", None, 0),
    "clinical": _built_in(partial(synthetic.clinical, False), "choice", PICK, 0),
    "openr1": _arena_data("openr1-50k", "math"),
    "medthink": _arena_data("medthink-23k", "choice"),
    "gsm8k": Entry(Hub("openai/gsm8k", "train", "main").rows, "math", REASON, _file("math/gsm8k/train*.jsonl")),
    "asdiv": Entry(Hub("EleutherAI/asdiv", "validation").rows, "math", None, _file("math/asdiv/*.jsonl"), _worked_sums),
}

BENCHMARKS: dict[str, Entry] = {
    "word_problems": _built_in(partial(synthetic.word_problems, True), "math", None, 160),
    "clinical": _built_in(partial(synthetic.clinical, True), "choice", PICK, 96),
    "word_problems_large": _built_in(synthetic.word_problems_large, "math", None, 160),
    "facts": replace(_LARGE_SUITE["facts"], limit=128),
    "instructions": replace(_LARGE_SUITE["instructions"], limit=64),
    "puzzles": replace(_LARGE_SUITE["puzzles"], limit=128),
    **{f"{name}_large": entry for name, entry in _LARGE_SUITE.items()},
    "everyday": replace(_built_in(everyday.rows, "behaviour", None, 48), limit=64),
    "math500": _competition(Hub("HuggingFaceH4/MATH-500", "test"), "math500"),
    "amc23": _competition(Hub("math-ai/amc23", "test"), "amc23"),
    "aime24": _competition(Hub("Maxwell-Jia/AIME_2024"), "aime24"),
    "gsm8k": _math(Hub("openai/gsm8k", "test", "main"), "gsm8k", max_tokens=1024),
    # The Hub's copy splits its 1,000 problems into 700 and 300.
    "svamp": _math(Hub("ChilleD/SVAMP", "train+test"), "svamp", "{body} {question}", max_tokens=1024),
    "medmcqa": _medical("MedMCQA_validation", "medmcqa/*.jsonl"),
    "medqa": _medical("MedQA_USLME_test", "medqa/*.jsonl"),
    "pubmedqa": replace(_medical("PubMedQA_test"), local=_pubmedqa),
    "mmlu_pro_medical": _medical("MMLU-Pro_Medical_test", "mmlu_pro/*.jsonl"),
    "gpqa_medical": _medical("GPQA_Medical_test"),
    "lancet": _medical("Lancet"),
    "nejm": _medical("NEJM"),
    "medbullets_op4": _medical("MedBullets_op4", "medbullets/medbullets_op4.jsonl"),
    "medbullets_op5": _medical("MedBullets_op5", "medbullets/medbullets_op5.jsonl"),
    "medxpertqa": _medical("MedXpertQA"),
    "ifeval": Entry(
        Hub("google/IFEval").rows,
        "ifeval",
        None,
        _file("general/ifeval/input_data.jsonl"),
        max_tokens=1024,
        release_turn=release_turns.ifeval,
    ),
    "nq_open": Entry(
        Hub("google-research-datasets/nq_open", "validation").rows,
        "nq",
        SHORT_ANSWER + "?",
        _file("general/nq_open/NQ-open.dev.jsonl"),
        max_tokens=50,
        release_turn=release_turns.natural_questions,
    ),
    "bbh": Entry(
        bbh.from_hub,
        "bbh",
        "{shots}\n\nQ: {prompt}\nA: Let's think step by step.",
        bbh.from_folder,
        bbh.with_shots,
        max_tokens=512,
        stratum="task",
        bare_for_base=True,
        release_turn=release_turns.bbh,
    ),
}

SIZES = {"math500": 500, "amc23": 40, "aime24": 30, "gsm8k": 1319, "svamp": 1000, "ifeval": 541, "nq_open": 3610}
SIZES |= {"bbh": 6511, "medmcqa": 4183, "medqa": 1273, "pubmedqa": 1000, "mmlu_pro_medical": 1535}
SIZES |= {"medbullets_op4": 308, "medbullets_op5": 308}
"""How many questions a benchmark's name stands for."""

SETS: dict[str, list[dict[str, Any]]] = {
    "wider_retention": [
        {"harness": "hellaswag", "shots": 10, "metric": "acc_norm"},
        {"harness": "winogrande"},
        {"harness": "mmlu", "shots": 5},
        {"harness": "arc_challenge", "metric": "acc_norm"},
        {"harness": "xcopa"},
    ]
}
"""Names that stand for several benchmarks."""
