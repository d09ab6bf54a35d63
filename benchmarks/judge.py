"""A judge against published verdicts: Qwen2.5-Math's on its own solutions. It needs DATA_DIR.

It takes up to 20 right replies and 20 wrong ones. Each is cut to its end, where its answer is. JUDGE names the model.
"""

import os
import tempfile

from arena_ray import score
from arena_ray.tasks.files import read_rows
from benchmarks.inputs import LOCATIONS

ROWS, LAST_CHARACTERS = 40, 200


def run(rounds):
    problems = read_rows(LOCATIONS.find("oracles/math_qwen_cot/math_cot_100.jsonl.gz"))
    by_verdict = {True: {}, False: {}}
    for problem in (x for x in problems if len(x["question"]) < 300):
        for reply, verdict in zip(problem["response"], problem["score"], strict=True):
            row = {"question": problem["question"], "answer": problem["gt"], "response": reply[-LAST_CHARACTERS:]}
            by_verdict[verdict].setdefault(problem["question"], row | {"verdict": verdict})
    rows = [row for own in by_verdict.values() for row in list(own.values())[: ROWS // 2]]
    judge = {"model": os.environ.get("JUDGE", "HuggingFaceTB/SmolLM2-360M-Instruct"), "max_tokens": 64}
    with tempfile.TemporaryDirectory() as storage:
        return {"judge_agreement": {"judge": judge["model"]} | score("judge", rows, judge=judge, storage=storage)}
