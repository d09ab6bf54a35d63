"""IFEval, by lm-eval's checkers, made deterministic and independent of the network."""

import random
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.row import Row, RowError, as_structure


@cache
def library() -> Any:
    import langdetect
    import nltk

    # On import, lm-eval downloads a sentence model unless it finds a folder of that name. The model is not used.
    with TemporaryDirectory() as folder:
        Path(folder, "tokenizers/punkt_tab").mkdir(parents=True)
        nltk.data.path.append(folder)
        from lm_eval.tasks.ifeval import instructions, instructions_registry, instructions_util, utils

        nltk.data.path.remove(folder)

    class LiteralLetter(instructions.LetterFrequencyChecker):
        """Counts `#` as `#`, where the original swaps in a random letter."""

        def build_description(self, *, letter: str, **others: Any) -> None:
            super().build_description(letter="a", **others)
            self._letter = letter.strip().lower()

    sentences = nltk.tokenize.PunktSentenceTokenizer()  # untrained, so the same on every machine
    instructions_util._get_sentence_tokenizer = lambda: sentences
    nltk.tokenize._get_punkt_tokenizer = lambda language="english": sentences
    instructions_registry.INSTRUCTION_DICT["keywords:letter_frequency"] = LiteralLetter
    langdetect.DetectorFactory.seed = 0
    return utils


def gold(row: Row) -> dict[str, Any]:
    ids = as_structure(row.first("instruction_id_list"))
    arguments = as_structure(row.first("kwargs"))
    if not (isinstance(ids, list) and isinstance(arguments, list) and len(ids) == len(arguments) > 0):
        raise RowError("instruction_id_list and kwargs must be lists of one length")
    whole = [
        {k: int(v) if isinstance(v, float) else v for k, v in (x or {}).items() if v is not None} for x in arguments
    ]
    return {"prompt": row.first("prompt"), "instruction_id_list": ids, "kwargs": whole}


def grade(response: str, gold: dict[str, Any]) -> Verdict:
    """The score is the share of instructions that were strictly followed."""
    checkers = library()
    example = checkers.InputExample(key=0, **gold)
    results = []
    for check in (checkers.test_instruction_following_strict, checkers.test_instruction_following_loose):
        random.seed(0)  # a checker draws any argument that it is not given
        results.append(check(example, response).follow_instruction_list)
    strict, loose = results
    extras = {
        "prompt_strict": float(all(strict)),
        "prompt_loose": float(all(loose)),
        "instruction_loose": sum(loose) / len(loose),
    }
    return Verdict(sum(strict) / len(strict), bool(response.strip()), extras, tuple(strict))
