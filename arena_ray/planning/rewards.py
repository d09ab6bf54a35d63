"""The check that a user's reward functions can be called: each is tried on sample replies before any work."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from arena_ray.errors import InputError
from arena_ray.tasks.forking import CrashError, ForkServer
from arena_ray.tasks.graders import TIME_LIMIT, Grader
from arena_ray.tasks.graders.environment import OWN_SECONDS, Environment
from arena_ray.tasks.graders.functions import ASKED, SIGNATURES, Function
from arena_ray.tasks.graders.response import Response
from arena_ray.tasks.graders.users import UsersGrader
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.tasks.task import Example

SAMPLED = "the reward "
SAMPLE_REPLIES = ("42", "The answer is 7.", "<think>So.</think> <answer>A</answer>", '{"answer": 1}', "I do not know.")
WHOSE = {"ours": "", "trl": ", in TRL's form,", "verl": ", in verl's form,"}


def check_rewards(grader: Grader, row: Example) -> Iterator[str]:
    """Yields what each function gives the first sample that it can score. One that can score none is refused.

    The row's own answer is the first sample, if it has one.
    """
    assert isinstance(grader, UsersGrader)
    replies = [str(x) for x in (row.taught, row.gold.get("answer"), *SAMPLE_REPLIES) if x not in (None, "")]
    if grader.environment:
        yield _tried_environment(grader.environment, row)
    with GradingPool(1, TIME_LIMIT) as pool:
        for part in grader.parts:
            if isinstance(part.source, Function) and not part.source.reads_the_environment:
                alone = replace(grader, parts=(part._replace(weight=1.0),))
                yield _tried(alone, part.source, pool, replies, row)


def _tried(grader: UsersGrader, function: Function, pool: GradingPool, replies: list[str], row: Example) -> str:
    name = f"{SAMPLED}{function.reference}{WHOSE[function.convention]}"
    errors = []
    for reply in replies:
        ((verdict, error),) = grader.grade_all(pool, [reply], [row.gold])
        if error is None:
            value = f"{verdict.score:g}" if verdict.answered else "None"
            return f"{name} gives {value} to the reply {reply[:60]!r} on {row.origin}"
        errors.append(error)
    raise InputError(f"{name} fails on every sample reply to {row.origin}: {errors[0]}. It must be one of {SIGNATURES}")


def _tried_environment(environment: Environment, row: Example) -> str:
    """Plays an episode in which the model calls no tool."""
    name = f"the environment {environment.of_class.reference}"
    reply = Response.of(SAMPLE_REPLIES[-1])
    with closing(ForkServer(environment.session)) as server, closing(server.fork()) as fork:
        try:
            fork.send(OWN_SECONDS, "reset", row.gold, 0)
            fork.result()
            fork.send(OWN_SECONDS, "end", row.gold[ASKED]["turns"], reply)
            values, _ = fork.result()
        except CrashError as error:
            raise InputError(f"{name} fails on {row.origin}, in an episode with no call: {error}") from error
    tools = ", ".join(tool["function"]["name"] for tool in environment.tools) or "none"
    rewards = ", ".join(f"{score:g} from {label}" for label, (score, _) in values.items() if score is not None)
    return f"{name} has the tools: {tools}. With no call, {row.origin} gets {rewards or 'no reward from it'}"
