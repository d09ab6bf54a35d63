"""Tasks of lm-evaluation-harness that read local files in place of the Hub."""

import json
from importlib.util import find_spec
from pathlib import Path

import pyarrow.parquet as pq

TASKS = Path(find_spec("lm_eval").origin).with_name("tasks")
SUBJECTS = ("anatomy", "high_school_geography", "marketing")
VALIDATION_SETS = {"arc_easy": "arc/arc_easy.yaml", "piqa": "piqa/piqa.yaml", "winogrande": "winogrande/default.yaml"}


def write(folder, name, config):
    """The task is called `local_NAME`."""
    config = config | {"task": f"local_{name}"}
    (path := folder / f"{name}.yaml").write_text("".join(f"{key}: {json.dumps(x)}\n" for key, x in config.items()))
    return str(path)


def replying(folder, file, header, reply_tokens, metric="exact_match"):
    """For a CSV file whose `header` names its prompts and its replies."""
    task = {
        "dataset_path": "csv",
        "dataset_kwargs": {"data_files": {"test": file}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": header[0],
        "doc_to_target": header[1],
        "generation_kwargs": {"until": [], "do_sample": False, "max_gen_toks": reply_tokens},
        "metric_list": [{"metric": metric}],
    }
    return write(folder, Path(file).stem, task)


def task_file(folder, name, include, files, rows, **changes):
    """The harness's own task on local files, with the first rows of its test split."""
    paths = {split: str(folder / f"{name}-{split}.parquet") for split in files}
    for split, file in files.items():
        pq.write_table(pq.read_table(file)[: rows if split == "test" else None], paths[split])
    splits = {"training_split": None, "validation_split": None, "test_split": "test"}
    data = {"dataset_path": "parquet", "dataset_name": None, "dataset_kwargs": {"data_files": paths}}
    return write(folder, name, {"include": str(TASKS / include), "tag": [], **data, **splits, **changes})


def validation_set(data, folder, name, rows):
    return task_file(folder, name, VALIDATION_SETS[name], {"test": data / f"{name}/validation.parquet"}, rows)


def mmlu(data, folder, rows):
    """Three subjects, each of so many rows."""
    for subject in SUBJECTS:
        files = {split: data / f"mmlu/{subject}/{split}.parquet" for split in ("dev", "test")}
        task_file(folder, subject, f"mmlu/default/mmlu_{subject}.yaml", files, rows)
    group = {"group": "local_mmlu", "task": [f"local_{subject}" for subject in SUBJECTS]}
    group["aggregate_metric_list"] = [{"metric": "acc", "weight_by_size": True}]
    (path := folder / "mmlu.yaml").write_text(json.dumps(group))
    return str(path)
