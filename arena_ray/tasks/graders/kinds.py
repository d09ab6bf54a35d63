"""What each grader needs, and what its score means. Code elsewhere asks for these traits, and never for a name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from arena_ray.errors import unknown

BEHAVIOUR, JUDGE, LIKELIHOOD = "behaviour", "judge", "likelihood"
AGREEMENT = "agreement"
HARNESS = "harness "
"""A harness task's grader is named by this and its metric."""
REWARD = "reward "
"""A sum of rewards is named by this and its terms, as in `reward 0.2*my.py:tidy + math`."""
OVERLAP_SPREAD = 10
"""A score such as chrF moves by degrees, where others are right or wrong."""


@dataclass(frozen=True)
class Kind:
    """The traits of a grader. A stored plan has only a grader's name, so they follow from that."""

    version: int = 1
    """It names verdicts, and any fix raises it."""
    libraries: tuple[str, ...] = ()
    """Those that decide a verdict."""
    reward_version: int = 1
    """It names GRPO's checkpoints, and a fix raises it only if the fault made training wrong."""

    measure: str = ""
    """What a user calls its score, if that is more than the share of right answers."""

    needs_answers: bool = True
    """Whether a row must give its right answer."""
    needs_own_columns: bool = False
    """Whether its rows have columns of a form that only it reads, such as IFEval's instructions."""
    needs_whole_row: bool = False
    is_a_reward: bool = False
    """Then a score is any real number, and only differences between scores mean anything."""
    needs_a_judge: bool = False
    """Then a reply with no verdict says nothing of the model, and has no part in the score."""
    may_run_long: bool = False
    """Whether even a right answer must be graded in a process of its own, under a time limit."""
    reply_for_answer: str = "{}"
    """How a bare answer is put as a reply."""

    is_likelihood: bool = False
    """Then nothing is generated, and a question's score is the mean log-probability of its given replies."""
    shows_behaviour: bool = False
    """Then a prompt has no right answer, and the score says whether the reply broke."""
    measures_agreement: bool = False
    """Then a prompt has no right answer, and the score says how like the reply is to an earlier model's."""
    of_free_text: bool = False
    is_like_its_answer: bool = False
    """Then a good reply is about as long as the file's own, and all the answers to one question are its references."""
    counts_items: bool = False
    """Then the score is a micro-averaged F1, in which a reply counts by the `items` of its verdict."""
    of_bare_answers: bool = False
    """Then a good reply is the answer itself. Other graders leave room for reasoning."""
    of_labels: bool = False
    """Then each verdict names the label that the reply gave, and confusions can be counted."""
    has_alternatives: bool = False
    """Whether several right answers are stored as a list."""
    can_list_answers: bool = False
    """Whether an engine can give the probability of the right answer."""
    is_of_the_harness: bool = False
    """Then its verdicts hold that probability, and its right answers are the places of options."""
    has_release_rule: bool = False
    """Whether the paper's release grades it by a rule of its own."""

    @property
    def unit(self) -> int:
        """What a verdict is multiplied by to give a question's score: percent, or nats as they are."""
        return 1 if self.is_likelihood else 100

    @property
    def is_an_overlap(self) -> bool:
        """Whether its score says how much of a reference a reply has, so that no reply is simply wrong."""
        return self.of_free_text and self.is_like_its_answer

    def spread(self, samples: int) -> float:
        """Returns about how far two points' scores on a question lie apart when they differ; 0 if unknown."""
        if self.is_likelihood:
            return 0
        return (OVERLAP_SPREAD if self.is_an_overlap else 100) / samples**0.5


_BARE = Kind(of_bare_answers=True)
_OVERLAP = Kind(of_free_text=True, is_like_its_answer=True)
_F1 = replace(_BARE, measure="F1", counts_items=True)

KINDS = {
    "math": Kind(2, ("math-verify", "latex2sympy2_extended", "sympy"), may_run_long=True, has_release_rule=True),
    "choice": Kind(2, can_list_answers=True, has_release_rule=True),
    "label": replace(_BARE, version=3, measure="accuracy", of_labels=True, can_list_answers=True),
    "labels": replace(_F1, version=3),
    "items": _F1,
    "exact": replace(_BARE, measure="exact match", has_alternatives=True),
    "code": replace(_BARE, measure="exact match", has_alternatives=True, is_like_its_answer=True),
    "json": replace(_BARE, measure="exact match"),
    "fields": replace(_BARE, measure="right fields"),
    "tool_call": replace(_BARE, needs_own_columns=True),
    "chrf": replace(_OVERLAP, measure="chrF", libraries=("sacrebleu",), has_alternatives=True),
    "rouge": replace(_OVERLAP, version=2, measure="ROUGE-L", libraries=("rouge-score",), has_alternatives=True),
    "f1": replace(_OVERLAP, version=2, measure="word F1", has_alternatives=True),
    JUDGE: Kind(2, of_free_text=True, needs_a_judge=True),
    "nq": Kind(has_alternatives=True, has_release_rule=True),
    "bbh": Kind(2, reply_for_answer="The answer is {}", has_release_rule=True),
    "ifeval": Kind(
        1, ("lm-eval", "nltk", "langdetect"), needs_answers=False, needs_own_columns=True, has_release_rule=True
    ),
    "short_answer": Kind(2, needs_own_columns=True, has_alternatives=True),
    "reasoning_gym": Kind(1, ("reasoning-gym",), measure="accuracy", needs_own_columns=True),
    "instruction": Kind(needs_answers=False, needs_own_columns=True),
    BEHAVIOUR: Kind(2, ("langdetect",), needs_answers=False, shows_behaviour=True),
    AGREEMENT: Kind(1, ("sacrebleu",), measure="agreement", needs_answers=False, measures_agreement=True),
    LIKELIHOOD: Kind(needs_answers=False, is_likelihood=True),
}
"""The built-in graders. Each but `likelihood` is a module with `gold(row)` and `grade(response, gold)`."""
_OF_A_USER = Kind(needs_answers=False, needs_whole_row=True)
_OF_REWARDS = replace(_OF_A_USER, is_a_reward=True, measure="mean reward x 100")
_OF_THE_HARNESS = Kind(is_of_the_harness=True)


def kind_of(name: str) -> Kind:
    if name.startswith(HARNESS):
        return _OF_THE_HARNESS
    if name.startswith(REWARD):
        has_built_in = any(":" not in term for term, _ in terms_of(name))
        return replace(_OF_REWARDS, needs_answers=has_built_in)
    if ":" in name:
        return _OF_A_USER
    if name not in KINDS:
        raise unknown("grader", name, KINDS)
    return KINDS[name]


def reward_name(terms: Sequence[str], weights: Sequence[float] | None = None) -> str:
    """Returns the name of the grader that gives a weighted sum of rewards. One built-in grader keeps its own."""
    weights = weights or [1] * len(terms)
    if list(weights) == [1] and ":" not in terms[0]:
        return terms[0]
    pairs = zip(terms, weights, strict=True)
    return REWARD + " + ".join(term if weight == 1 else f"{weight!r}*{term}" for term, weight in pairs)


def terms_of(name: str) -> list[tuple[str, float]]:
    """Returns each term of a sum of rewards with its weight. Any other name is a sum of one."""
    if not name.startswith(REWARD):
        return [(name, 1.0)]
    terms = (re.fullmatch(r"(?:(-?\d[\d.e+-]*)\*)?(.*)", term) for term in name.removeprefix(REWARD).split(" + "))
    return [(term[2], float(term[1] or 1)) for term in terms if term]
