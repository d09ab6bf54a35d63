"""A data file with no setting given, on three unlike tasks, against a grid of five rates.

The grid has the automatic sweep's anchor, schedule and steps. Both are scored on 200 rows that are in neither's file.
It needs DATA_DIR, and takes about two hours on two cores. With ARENA_STORAGE set it resumes.
"""

import csv
import json
import os
import random
import tempfile
import time
from pathlib import Path

from arena_ray import load_results, run_sweep
from arena_ray.config.loading import load_config
from arena_ray.config.parsing import parse
from arena_ray.planning.checks import checked_candidates
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import read_inputs
from arena_ray.policies import policy_of
from arena_ray.store.files import Store
from arena_ray.tasks.loading import Task
from arena_ray.tasks.task import DataSettings
from arena_ray.work.cost import Rates
from arena_ray.work.graph import with_needs
from benchmarks.inputs import LOCATIONS, MODEL

RATES = [2e-4, 7e-4, 2e-3, 6e-3, 2e-2]
TEST_ROWS = 200
SCIQ, NQ_OPEN = parse(Path(__file__).with_name("suite.yaml").read_text(), "suite")["general"][3:]
UNSEEN = [SCIQ | {"limit": 1000}, NQ_OPEN]


def labels():
    """Every fourth intent of Banking77."""
    with LOCATIONS.find("support/banking77/train.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    intents = sorted({intent for _, intent in rows})[::4]
    return ("customer_message", "queue"), [row for row in rows if row[1] in intents], 1000


def formulas():
    rows = Task(DataSettings(name="asdiv"), LOCATIONS).training_set(rewarded=False).rows
    return ("story", "formula"), [[turn.content for turn in row.messages] for row in rows], 500


def records():
    """Invented bookings."""
    draw, rows = random.Random(0), []
    people = "Amara Bruno Chen Dalia Emil Farah Goran Hana Ivo Jonas Keiko Luis Mira Noor Oskar Priya Rafael Sanne"
    cities = "Oslo Lima Cairo Dublin Hanoi Porto Quito Riga Seoul Tunis Vienna Zagreb Accra Bergen Kyoto Malaga"
    spans = {"one night": 1, "two nights": 2, "3 nights": 3, "four nights": 4, "5 nights": 5, "a week": 7}
    forms = (
        "{name} wants a room in {city} for {span}.",
        "Book {span} in {city}, please. It is for {name}, and {other} pays.",
        "{other} says that {name} will stay in {city} for {span}.",
        "This is {name}. I am flying from {home} to {city} and need a bed for {span}.",
        "Not {home} after all: put {name} up in {city}, {span}.",
        "Could you find {name} of {home} a hotel in {city}? The trip lasts {span}.",
    )
    for _ in range(900):
        (name, other), (city, home) = draw.sample(people.split(), 2), draw.sample(cities.split(), 2)
        span = draw.choice(list(spans))
        text = draw.choice(forms).format(name=name, other=other, city=city, home=home, span=span)
        rows.append([text, json.dumps({"guest": name, "city": city, "nights": spans[span]})])
    return ("note", "record"), rows, 500


TASKS = {"labels": labels, "formulas": formulas, "records": records}


def write_files(name, folder):
    header, rows, count = TASKS[name]()
    random.Random(0).shuffle(rows := list({text: (text, answer) for text, answer in rows}.values()))
    for suffix, part in (("", rows[:count]), ("_test", rows[count : count + TEST_ROWS])):
        with Path(folder, f"{name}{suffix}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("ticket_no", *header), *((x, *row) for x, row in enumerate(part, 1))])
    return str(Path(folder, f"{name}.csv")), str(Path(folder, f"{name}_test.csv"))


def flops(sweep, storage, *overrides):
    """Of all the work that it stands for, by the sweep's own reckoning."""
    finder, store = Finder(load_config(sweep, "cpu", overrides)), Store(storage)
    policy = policy_of(read_inputs(finder, checked_candidates(finder), store), store, Rates())
    if policy.inputs.config.is_automatic:
        assert not policy.next()
    pilots = [piece for pilot in policy.plan.arenas[0].pilots for piece in pilot.work]
    work = {piece.name: piece for piece in (*with_needs(policy.plan.work + pilots), *pilots)}.values()
    return sum(piece.cost.pass_flops + piece.cost.decoding_flops for piece in work)


def scores(name, sweep, storage):
    rows = run_sweep(sweep | {"name": name}, storage=storage, data_dir=LOCATIONS.data_dir).to_pylist()
    by_point = {row["point"]: {} for row in rows}
    for row in load_results(name, storage=storage, table="benchmarks").to_pylist():
        by_point[row["point"]][row["benchmark"]] = row["score"]
    return [by_point[row["point"]] | {"params": row["params"], "alpha": row["alpha"]} for row in rows]


def automatic(name, storage, model=MODEL):
    """With its recommended model's scores on questions that the sweep never saw."""
    data, test = write_files(name, storage)
    started = time.perf_counter()
    rows = run_sweep(data, overrides={"model": model}, storage=storage).to_pylist()
    seconds, best = time.perf_counter() - started, next(row for row in rows if row["recommended"])
    chosen = parse(Path(storage, f"sweeps/{name}/chosen.yaml").read_text(), name)
    unseen = chosen | {"target": [{"path": test, "name": "test"}], "general": UNSEEN, "eval": {"probe_prompts": 0}}
    unseen["methods"] = [next(x for x in chosen["methods"] if bool(x["sft"].get("anchor")) == (best["anchor"] == "kl"))]
    unseen["methods"][0].pop("variants", None)
    unseen["variants"] = [{"name": "interpolate", "alpha": best["alpha"]}]
    unseen["eval"] |= {"probabilities": False}
    base, tuned = scores(f"{name}-unseen", unseen, storage)
    return {"seconds": seconds, "steps": best["step"], "base": base, "recommended": tuned}, unseen


def grid(name, unseen, storage):
    (method,) = unseen["methods"]
    sweep = unseen | {"methods": [method | {"sft": method["sft"] | {"lr": RATES}}], "variants": ["interpolate"]}
    whole = {key: value for key, value in sweep.items() if key not in ("target", "general", "eval")}
    whole["eval"] = {"probabilities": False}
    share = flops(str(Path(storage, f"{name}.csv")), storage) / flops(whole | {"name": "grid"}, storage)
    on_target = sweep | {"general": [{"name": "facts", "limit": 2}], "eval": sweep["eval"] | {"everyday": False}}
    _, *points = scores(f"{name}-grid", on_target, storage)
    return {"grid": {f"{json.loads(x['params'])['lr']:g}": x["test"] for x in points}, "share_of_compute": share}


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        storage, found = os.environ.get("ARENA_STORAGE", scratch), {}
        for name in TASKS:
            figures, unseen = automatic(name, storage)
            found[name] = figures | grid(name, unseen, storage)
    return {"automatic": found}
