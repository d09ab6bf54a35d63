"""A data file with no setting given, on three unlike tasks, against a grid of five rates.

The grid has the automatic sweep's anchor, schedule and steps. Both are scored on 200 rows that are in neither's file.
It needs DATA_DIR, and takes about three hours on two cores. With ARENA_STORAGE set it resumes.
"""

import json
import os
import random
import tempfile
import time
from pathlib import Path

from arena_ray import load_results, run_sweep
from arena_ray.config.loading import load_config
from arena_ray.config.parsing import parse
from arena_ray.lab.pricing import price
from arena_ray.lab.schedule import Deadline, Schedule
from arena_ray.planning.checks import checked_cells
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import read_inputs
from arena_ray.store.files import Store
from arena_ray.tasks.loading import Task
from arena_ray.tasks.task import DataSettings
from arena_ray.work.generate import ShardWork
from benchmarks import inputs
from benchmarks.inputs import LOCATIONS, MODEL

RATES = [2e-4, 7e-4, 2e-3, 6e-3, 2e-2]
TEST_ROWS = 200
UNSEEN = inputs.short_answers(sciq=1000, nq_open=128, max_tokens=20)


def shuffled(rows):
    """With each text once."""
    random.Random(0).shuffle(distinct := list({text: (text, answer) for text, answer in rows}.values()))
    return distinct


def labels():
    return ("customer_message", "queue"), inputs.tickets(every=4), 1000


def formulas():
    rows = Task(DataSettings(name="asdiv"), LOCATIONS).training_set(rewarded=False).rows
    return ("story", "formula"), shuffled([turn.content for turn in row.messages] for row in rows), 500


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
    return ("note", "record"), shuffled(rows), 500


TASKS = {"labels": labels, "formulas": formulas, "records": records}


def write_files(name, folder):
    header, rows, count = TASKS[name]()
    parts = {name: rows[:count], f"{name}_test": rows[count : count + TEST_ROWS]}
    numbered = {stem: [(number, *row) for number, row in enumerate(part, 1)] for stem, part in parts.items()}
    return [inputs.write_csv(Path(folder, f"{x}.csv"), ("ticket_no", *header), part) for x, part in numbered.items()]


def flops(sweep, scoring=True, chosen_steps=None):
    """Returns the FLOP of a whole sweep by its own reckoning. `chosen_steps` is where `steps: auto` came to a stop."""
    finder = Finder(load_config(sweep, "cpu"))
    with tempfile.TemporaryDirectory() as empty:
        store = Store(empty)
        schedule = Schedule(steps=chosen_steps, alphas=0)
        lab = price(read_inputs(finder, checked_cells(finder), store), store, Deadline(schedule))
    costs = [cost for piece, cost in lab.asked.values() if scoring or not isinstance(piece, ShardWork)]
    return sum(cost.pass_flops + cost.decoding_flops for cost in costs)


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
    unseen["methods"] = [
        next(x for x in chosen["methods"] if (x["sft"]["anchor"] == "none") == (best["anchor"] == "none"))
    ]
    unseen["methods"][0].pop("variants", None)
    unseen["variants"] = [{"name": "interpolate", "alpha": best["alpha"]}]
    unseen["eval"] |= {"race": False}
    base, tuned = scores(f"{name}-unseen", unseen, storage)
    return {"seconds": seconds, "steps": best["step"], "base": base, "recommended": tuned}, unseen


def grid(name, unseen, storage):
    (method,) = unseen["methods"]

    def at(rate):
        return method | {"sft": method["sft"] | {"lr": rate}}

    sweep = unseen | {"methods": [at(RATES)], "variants": ["interpolate"]}
    whole = {key: value for key, value in sweep.items() if key not in ("target", "general", "eval")}
    whole["eval"] = {"probabilities": False}
    share = flops(str(Path(storage, f"{name}.csv")), chosen_steps=method["sft"]["steps"]) / flops(whole)
    on_target = sweep | {"general": [{"name": "facts", "limit": 2}], "eval": sweep["eval"] | {"everyday": False}}
    found = {}
    for rate in RATES:
        _, point = scores(f"{name}-grid", on_target | {"methods": [at(rate)]}, storage)
        found[f"{rate:g}"] = point["test"]
        if point["test"] < max(found.values()) / 2:
            break  # it has collapsed, and so would every higher rate
    return {"grid": found, "share_of_compute": share}


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        storage, found = os.environ.get("ARENA_STORAGE", scratch), {}
        for name in TASKS:
            figures, unseen = automatic(name, storage)
            found[name] = figures | grid(name, unseen, storage)
    return {"automatic": found}
