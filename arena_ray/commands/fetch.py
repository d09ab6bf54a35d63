"""`arena-ray fetch`."""

import shutil

from arena_ray.checkpoints.checkpoint import named_base
from arena_ray.config import grid
from arena_ray.config.loading import Config
from arena_ray.config.schema import CheckpointSettings
from arena_ray.errors import printable
from arena_ray.models.source import PICKLED_FILES, SMALL_FILES, WEIGHT_FILES, matching
from arena_ray.planning.finder import Finder


def run(config: Config) -> None:
    sweep = config.sweep
    finder = Finder(config)
    data_dir = config.locations.data_dir
    assert data_dir is not None
    subjects = grid.subjects(sweep)
    trials = grid.cells(sweep, grid.extremes)
    tasks = [task for domain in dict.fromkeys(x.domain for x in subjects) for task in finder.tasks(domain)]
    repairs = [repair for repair, _ in grid.repairs(sweep)]
    anchors = [x.anchor for x in trials] + [repair.anchor for repair in repairs]
    taught = [anchor.data for anchor in anchors if anchor] + [repair.prompts for repair in repairs]
    tasks += map(finder.task, {repr(data): data for data in taught if data}.values())
    checkpoints = finder.external()
    models = tuple(dict.fromkeys(x.model for x in subjects))
    for entry in checkpoints:  # a copy has only the files that are read, so it could not show that others exist
        finder.checkpoint(entry, models)[0].verify()
    for path, model in dict.fromkeys((x.start_path, x.subject.model) for x in trials if x.start_path):
        finder.checkpoint(CheckpointSettings(path=path), (model,))[0].verify(may_be_unchanged=True)
    external = [*(x.path for x in checkpoints), *(x.start_path for x in trials)]
    names = [*models, sweep.chat.tokenizer, *external, *(x.base for x in checkpoints)]
    names += [named_base(finder.source(x.path).folder(weights=False)) for x in checkpoints if not x.base]
    for name in dict.fromkeys(name for name in names if name and "://" not in name):
        if (source := finder.source(name)).commit:
            folder = data_dir / "models" / name
            draft = folder.with_name(f".{folder.name}")
            draft.mkdir(parents=True, exist_ok=True)
            for file in matching(source.published(), (*SMALL_FILES, *WEIGHT_FILES, *PICKLED_FILES, "*.safetensors")):
                shutil.copyfile(file, draft / file.name)
            (draft / "COMMIT").write_text(f"{source.commit}\n")
            draft.rename(folder)
        print(f"model {printable(name)}" + (f" at {source.commit}" if source.commit else " is on disk"))
    for task in tasks:
        print(f"data {printable(task.name)}: {task.fetch()} rows")
    print(f"run it with --data-dir {printable(data_dir)}")
