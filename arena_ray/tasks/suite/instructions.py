"""The built-in benchmark `instructions`: write about a topic, in a form that a pattern can check."""

from collections.abc import Iterator
from itertools import product

from arena_ray.tasks.suite.short_answers import Cells

_TOPICS = (
    "river mountain market train bakery forest storm bridge kitchen museum farm desert castle school hospital "
    "bicycle candle clock mirror piano lighthouse volcano cave festival wedding puppy whale spider horse robot"
)
_FORMS = {
    "Write one sentence about a {}. Use the word 'quiet'.": r"\bquiet",
    "Write a sentence that has the words '{}' and 'morning' in it.": r"\bmorning",
    "Describe a {}, and mention the colour blue.": r"\bblue\b",
    "Write a sentence about a {} and a girl called Maria.": r"\bMaria\b",
    "Write one sentence about a {}. Begin with the word 'Yesterday'.": r"\A\W*Yesterday\b",
    "Begin a story about a {} with the words 'Once upon a time'.": r"\A\W*Once upon a time\b",
    "Write a short letter to Sam about a {}. Begin with 'Dear Sam'.": r"\A\W*Dear Sam\b",
    "Write one question about a {}.": r"\A[^.!]*\?",
    "Give a numbered list of three short facts about a {}.": r"^1\. .+\n+2\. ",
    "List three things about a {} as bullet points.": r"^[-*•] .+\n+[-*•] ",
    "Describe a {} in one sentence of fewer than 25 words.": r"\A(\S+\s+){,23}\S+[.!]\W*\Z",
    "Write one sentence about a {}. Do not use any commas.": r"\A[^,]*[.!]\W*\Z",
    "Write one sentence about a {} that includes the year 1999.": r"\b1999\b",
    "Write one sentence that compares a {} with a painting.": r"\bpainting",
    "Write one sentence about a {} in Paris.": r"\bParis",
    "Write one sentence about a {}, in the first person. Use the word 'I'.": r"(?-i:\bI\b)",
}


def rows() -> Iterator[Cells]:
    for topic, (template, pattern) in product(_TOPICS.split(), _FORMS.items()):
        others = [other for other in _TOPICS.split() if other != topic]
        yield {"prompt": template.format(topic), "topic": topic, "pattern": pattern, "other_topics": others}
