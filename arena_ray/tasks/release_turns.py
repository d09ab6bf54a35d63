"""Each benchmark's question as the PEFT-Arena release asks it. The wording is that of Huang et al. and OpenCompass.

Cells are taken as they are, with no tidying, so that the tokens are the release's too.
"""

from arena_ray.models.message import Message
from arena_ray.models.release_prompts import AS_TEXT, MEDICAL
from arena_ray.tasks.row import Row


def mathematics(row: Row) -> Message:
    question = row.first("question", "problem").strip()
    if "body" in row:  # SVAMP
        question = f"{row['body'].strip().removesuffix('.')}. {question}"
    return Message.of("user", f"Question: {question}\nAnswer:", framing=AS_TEXT)


def medicine(row: Row) -> Message:
    options = "".join(f"\n{letter}. {text}" for letter, text in row["options"].items())
    request = "Please reason step by step, and put your final answer within \\boxed{}."
    return Message.of("user", f"{row['question']}{options}\n{request}", framing=MEDICAL)


def ifeval(row: Row) -> Message:
    return Message("user", row["prompt"])


def natural_questions(row: Row) -> Message:
    """OpenCompass's config goes on with a turn `A:`, which it leaves out for a model with a chat template."""
    instruction = (
        "Answer these questions, your answer should be as simple as possible, "
        "start your answer with the prompt 'The answer is '."
    )
    return Message("user", f"{instruction}\nQ: {row['question']}?")


def bbh(row: Row) -> Message:
    shots = row["shots"]
    if row["task"] == "sports_understanding":  # lm-eval breaks these examples into lines, and their authors do not
        shots = shots.replace("step by step.\n", "step by step. ")
    instruction = "Follow the given examples and answer the question."
    return Message("user", f"{instruction}\n{shots}\n\n\nQ: {row['input']}\nA: Let's think step by step.")
