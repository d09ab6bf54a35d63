"""The 27 tasks of BIG-Bench Hard, each question after its task's three worked examples from lm-eval."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from ruamel.yaml import YAML

from arena_ray.tasks.files import read_rows
from arena_ray.tasks.hub import Hub, HubReader
from arena_ray.tasks.row import Row

REPOSITORY = "SaylorTwift/bbh"


def _definitions() -> list[Path]:
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    return sorted((Path(spec.origin).parent / "tasks/bbh/cot_fewshot").glob("[a-z]*.yaml"))


def with_shots(rows: Iterable[Row]) -> Iterator[Row]:
    shots = {}
    for path in _definitions():
        task = YAML(typ="safe").load(path)
        examples = [
            task["doc_to_text"].replace("{{input}}", x["input"]) + x["target"]
            for x in task["fewshot_config"]["samples"]
        ]
        shots[path.stem] = task["description"] + "\n\n".join(examples)
    return (Row({**row, "shots": shots[row["task"]]}, row.origin) for row in rows)


def from_hub(read: HubReader) -> Iterator[Row]:
    for path in _definitions():
        yield from (Row({**row, "task": path.stem}, row.origin) for row in read(Hub(REPOSITORY, "test", path.stem)))


def from_folder(data_dir: Path) -> Iterator[Row] | None:
    """The authors' own files. One that is missing is an error, as it would change what the mean is over."""
    if not (folder := data_dir / "general/bbh/bbh").is_dir():
        return None
    tasks = [path.stem for path in _definitions()]
    return (Row({**row, "task": task}, row.origin) for task in tasks for row in read_rows(folder / f"{task}.json"))
