"""The built-in general tasks: short facts, checkable instructions and small puzzles."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

Cells = dict[str, Any]

_FACTS = {
    "What is the capital of {}?": "France=Paris, Japan=Tokyo, Italy=Rome, Spain=Madrid, Egypt=Cairo, Russia=Moscow, "
    "Germany=Berlin, Greece=Athens, Canada=Ottawa, Peru=Lima, Kenya=Nairobi, Norway=Oslo, Portugal=Lisbon, "
    "Ireland=Dublin, Thailand=Bangkok, Cuba=Havana",
    "Which language is mainly spoken in {}?": "Brazil=Portuguese, Mexico=Spanish, Austria=German, Egypt=Arabic, "
    "Australia=English, Iran=Persian|Farsi",
    "On which continent is {}?": "Nigeria=Africa, Vietnam=Asia, Poland=Europe, Chile=South America, Nepal=Asia, "
    "Ghana=Africa",
    "Who wrote {}?": "Hamlet=Shakespeare, Pride and Prejudice=Austen, Oliver Twist=Dickens, War and Peace=Tolstoy, "
    "Animal Farm=Orwell, The Odyssey=Homer",
    "Which element has the symbol {}?": "O=oxygen, Fe=iron, Au=gold, Na=sodium, H=hydrogen, Cu=copper",
    "What is the opposite of {}?": "hot=cold, day=night, heavy=light, early=late, north=south, empty=full",
    "What is a young {} called?": "dog=pup, cat=kitten, cow=calf, sheep=lamb, horse=foal, frog=tadpole",
    "Which planet is {}?": "the largest=Jupiter, closest to the Sun=Mercury, called the red planet=Mars, "
    "famous for its rings=Saturn",
    "Which organ {}?": "pumps blood=heart, makes bile=liver, makes insulin=pancreas, makes urine=kidney",
    "In which country is {}?": "the Taj Mahal=India, the Eiffel Tower=France, Mount Fuji=Japan, the Colosseum=Italy",
}

_TOPICS = ("the sea", "a garden", "winter", "a library")
_RULES: tuple[tuple[str, str, Cells], ...] = (
    ("Do not use any commas.", "punctuation:no_comma", {}),
    ("Use the word 'quiet'.", "keywords:existence", {"keywords": ["quiet"]}),
    ("Use the words 'blue' and 'morning'.", "keywords:existence", {"keywords": ["blue", "morning"]}),
    ("Do not use the word 'and'.", "keywords:forbidden_words", {"forbidden_words": ["and"]}),
    ("Put your whole reply in double quotes.", "startend:quotation", {}),
    ("End with the words: That is all.", "startend:end_checker", {"end_phrase": "That is all."}),
    ("Use fewer than 20 words.", "length_constraints:number_words", {"relation": "less than", "num_words": 20}),
    ("Use at least 15 words.", "length_constraints:number_words", {"relation": "at least", "num_words": 15}),
)

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
MONTHS = (
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
)
_KINDS = {
    "animal": "Tigers, rabbits and horses",
    "fruit": "Bananas, cherries and peaches",
    "color|colour": "Green, purple and yellow",
    "vehicle|transport": "Trucks, buses and cars",
    "instrument": "Violins, flutes and drums",
    "metal": "Iron, copper and zinc",
    "bird": "Sparrows, eagles and owls",
    "tree": "Oaks, pines and birches",
    "planet": "Mars, Venus and Saturn",
    "insect": "Ants, bees and beetles",
}


def facts(known: Mapping[str, str] = _FACTS) -> Iterator[Cells]:
    for question, pairs in known.items():
        for subject, answers in (pair.split("=") for pair in pairs.split(", ")):
            yield {"question": question.format(subject), "answer": answers.split("|")}


def instructions(topics: Sequence[str] = _TOPICS) -> Iterator[Cells]:
    for topic, (rule, kind, arguments) in product(topics, _RULES):
        prompt = f"Write one sentence about {topic}. {rule}"
        yield {"prompt": prompt, "instruction_id_list": [kind], "kwargs": [arguments]}


def puzzles() -> Iterator[Cells]:
    """No answer occurs in its question, and none needs a format that a target's replies could teach."""
    for cycle, questions in (
        (DAYS, ("Today is {}. What day is it tomorrow?", "Today is {}. What day was it yesterday?")),
        (MONTHS, ("It is {} now. Which month comes next?", "It is {} now. Which month has just ended?")),
    ):
        for (place, now), (question, step) in product(enumerate(cycle), zip(questions, (1, -1), strict=True)):
            yield {"question": question.format(now), "answer": [cycle[(place + step) % len(cycle)]]}
    for kind, members in _KINDS.items():
        yield {"question": f"{members} are all kinds of what?", "answer": kind.split("|")}
