"""Anchors and repairs, held against formulas in float64 and against stock transformers."""

import json
import re
import shutil

import peft
import pytest
import torch

import tiny
from arena_ray import InputError, load_results
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.methods import METHODS
from arena_ray.models.chat import Renderer
from arena_ray.models.message import Message
from arena_ray.planning import teachers
from arena_ray.report.anchors import anchor_costs
from arena_ray.report.naming import full_name
from arena_ray.store.files import Store
from arena_ray.tasks.suite.small_talk import PROMPTS
from arena_ray.training import head
from arena_ray.training.distillation import DistillationRow, Teacher
from arena_ray.training.distillation_tables import distillation_row
from arena_ray.training.settings import Sft
from arena_ray.training.sft import Batch, update
from arena_ray.updates.variants import Interpolate
from arena_ray.work.teach import Conversations, Teaching
from arena_ray.work.train import Training

LESSONS = {"count": 16, "prompt_tokens": 6, "reply_tokens": 8, "top_k": 8}
TASK, GENERAL = tiny.transcripts()[:4], tiny.transcripts((9, 30, 2))


def sweep(base, folder, anchor="kl", **changes):
    described = tiny.sweep(base, folder, lessons=LESSONS) | changes
    return described | {"train": described["train"] | {"anchor": anchor}}


def distributions(model, transcript):
    return model(torch.tensor([transcript.tokens])).logits[0, [x - 1 for x in transcript.supervised]].log_softmax(-1)


def cross_entropy(model, transcripts):
    own = [(one, torch.tensor(one.tokens)[one.supervised, None]) for one in transcripts]
    return -torch.cat([distributions(model, one).gather(1, tokens) for one, tokens in own]).mean()


@pytest.mark.parametrize("budget", [1, 10_000])
@pytest.mark.parametrize("k", [0, 5, tiny.VOCABULARY])
def test_the_gradient_is_that_of_a_float64_formula(base, k, budget, monkeypatch):
    """k = 0 is a replay, and the whole vocabulary is the exact KL."""
    monkeypatch.setitem(head.CHUNK_LOGITS, tiny.DEVICE.type, 7 * tiny.VOCABULARY)
    teacher, model = tiny.stock(base).double().requires_grad_(False), tiny.perturb(tiny.stock(base), 0.02).double()
    lessons, terms = [], []
    for one in GENERAL if k else ():
        p, q = distributions(teacher, one).exp(), distributions(model, one).exp()
        tokens = p.topk(k).indices
        if k < tiny.VOCABULARY:
            p, q = (torch.cat([x.gather(1, tokens), 1 - x.gather(1, tokens).sum(1, True)], 1) for x in (p, q))
        terms.append((p * (p / q).log()).sum(1))
        stored = p if k < tiny.VOCABULARY else torch.cat([p.gather(1, tokens), 0 * p[:, :1]], 1)
        lessons.append(DistillationRow(one, Teacher(tokens, stored.float())))
    task, anchor = cross_entropy(model, TASK), torch.cat(terms).mean() if k else cross_entropy(model, GENERAL)
    (task + 3 * anchor).backward()
    learner = tiny.learner(base, "full", Sft(micro_batch_tokens=budget, max_grad_norm=1e9))
    learner.model.load_state_dict(model.state_dict())
    monkeypatch.setattr(learner.optimizer, "zero_grad", lambda: None)
    anchor_rows = [[row] for row in lessons or map(DistillationRow, GENERAL)]
    metrics = update(learner, [Batch.of(TASK), Batch(anchor_rows, 3.0, "anchor_loss")], 1e-3)
    assert (metrics["loss"], metrics["anchor_loss"]) == pytest.approx((task.item(), anchor.item()), rel=1e-4)
    for name, parameter in model.named_parameters():
        found = learner.model.get_parameter(name).grad.cpu().double()
        assert torch.dist(found, parameter.grad) < 2e-5 * parameter.grad.norm(), name


def trained(described, storage, *overrides):
    store, plan = tiny.prepared(described, storage, *overrides)
    tiny.run(store, trainings := tiny.pieces(plan, Training))
    return [tiny.Ready(training.trained, store) for training in trainings]


def test_no_weight_is_a_plain_run_and_a_tiny_weight_is_close_to_one(base, tmp_path):
    anchors = ["none", {"weight": [0, 1e-7, 1]}]
    described = sweep(base, tmp_path, anchors, methods=[{"name": "lora", "rank": 4, "dropout": 0.0}])
    plain, *anchored = (tiny.weights(ready.checkpoint()) for ready in trained(described, tmp_path / "store"))
    none, tiny_weight, whole = (tiny.distance(plain, weights) for weights in anchored)
    assert none == 0 and tiny_weight < 1e-2 * whole


@pytest.mark.parametrize("anchor", ["kl", "replay"])
def test_an_anchored_run_resumes_exactly(base, tmp_path, anchor):
    described = sweep(base, tmp_path, anchor)
    (whole,) = trained(described, tmp_path / "whole")
    store, plan = tiny.prepared(described, tmp_path / "broken", "train.checkpoint_every=5")
    (training,) = tiny.pieces(plan, Training)
    tiny.run(store, training.needs)
    broken = tiny.Ready(training.trained, store)

    def fail(step, *_):
        if step == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        broken.train(fail)
    steps = []
    broken.train(lambda step, *_: steps.append(step))
    assert steps[0] == 6 and tiny.distance(*(tiny.weights(x.checkpoint()) for x in (whole, broken))) == 0


def lessons_of(described, storage, *overrides):
    store, plan = tiny.prepared(described, storage, *overrides)
    (teaching,) = {need.name: need for x in tiny.pieces(plan, Training) for need in x.needs}.values()
    tiny.run(store, [teaching])
    table, renderer = store.read_table(teaching.name), Renderer(teaching.model.chat)
    lessons = [distillation_row(table, row) for row in range(len(table))]
    return lessons, [renderer.decode(one.transcript.tokens[: one.transcript.spans[0][0]]) for one in lessons]


@pytest.mark.parametrize("instruct", [True, False])
def test_the_base_writes_lessons_once_for_every_method_and_kind(tmp_path, instruct):
    base = tiny.save_model(tmp_path / "base", instruct=instruct)
    described = sweep(base, tmp_path, ["kl", "replay"], methods=["lora", "ia3"], seed=[0, 1])
    lessons, prompts = lessons_of(described, tmp_path / "store")
    assert len({one.transcript for one in lessons}) == len(lessons) > LESSONS["count"] / 2
    near = [one for one, x in zip(lessons, prompts, strict=True) if x.startswith("<|bos|>u:s")]  # as in "say 100"
    small_talk = [one for one, x in zip(lessons, prompts, strict=True) if x[9:].partition("<|end|>")[0] in PROMPTS]
    assert 2 <= len(near) <= 8 and len(small_talk) == 20
    assert max(len(one.transcript.supervised) for one in near + small_talk) == 3
    far = [x for one, x in zip(lessons, prompts, strict=True) if not any(one is row for row in near + small_talk)]
    assert far and all(
        x.startswith("<|bos|>u:") and x.endswith("<|end|>a:") if instruct else x == "<|bos|>" for x in far
    )
    for one in lessons:
        expected = distributions(tiny.stock(base), one.transcript).exp().topk(LESSONS["top_k"])
        assert one.teacher.tokens.equal(expected.indices)
        with_rest = torch.cat([expected.values, 1 - expected.values.sum(1, True)], 1)
        torch.testing.assert_close(one.teacher.probabilities, with_rest, atol=1e-5, rtol=1e-4)


def test_the_base_never_asks_a_built_in_question_and_no_benchmark_renames_its_text(base, tmp_path, monkeypatch):
    described = sweep(base, tmp_path)
    key = tiny.plan(described, tmp_path).trials[0].checkpoints[0].key
    assert tiny.plan(described, tmp_path, "general=[facts]", "eval.limit=1").trials[0].checkpoints[0].key == key
    suite = tiny.inputs(
        described, "general=[facts_large, puzzles_large, instructions_large, everyday]", "demo.limit=null"
    )
    asked = {
        x.question for group in suite.benchmarks["custom"].values() for y in group if y.synthetic for x in y.questions
    }
    assert len(asked) > 500 and asked <= {chat[0].content for chat in teachers.built_in_questions().chats}

    _, prompts = lessons_of(described, tmp_path / "store")
    texts = [prompt.removeprefix("<|bos|>u:").removesuffix("<|end|>a:") for prompt in prompts[:5]]
    monkeypatch.setattr(
        teachers, "built_in_questions", lambda: Conversations(tuple((Message("user", x),) for x in texts))
    )
    assert set(prompts) - set(lessons_of(described, tmp_path / "store")[1]) == set(prompts[:5])


def test_given_data_keeps_its_replies_gets_the_bases_where_it_has_none_and_loses_benchmark_rows(base, tmp_path):
    chats = [[("user", "tell me")], [("user", "sing"), ("assistant", "la la")], [("user", "Name 3.")]]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    described = sweep(base, tmp_path, {"data": tiny.write_rows(tmp_path / "general.jsonl", rows)})
    lessons, prompts = lessons_of(described, tmp_path / "store")
    assert prompts == ["<|bos|>u:sing<|end|>a:", "<|bos|>u:tell me<|end|>a:"]
    assert len(lessons[0].transcript.supervised) == len("la la") + 1


@pytest.mark.parametrize("name", METHODS)
def test_with_every_method_an_anchor_and_a_repair_lower_the_kl_on_the_bases_lessons(base, tmp_path, name):
    rate = {"full": 1e-3, "vera": 5e-2, "ia3": 5e-2, "adalora": 5e-2}.get(name, 1e-2)
    described = sweep(
        base, tmp_path, ["none", {"weight": 10, "rows": 8}], methods=[{"name": name, **tiny.SETTINGS[name]}]
    )
    repair = {"steps": 12, "anchor": {"rows": 8, "weight": 10}}
    store, plan = tiny.prepared(
        described | {"repair": repair}, tmp_path / "store", f"train.lr={rate}", "lessons.top_k=999"
    )
    tiny.run(store, trainings := tiny.pieces(plan, Training)[:3])
    table, teacher, found = tiny.Ready(trainings[2].trained, store).rows(term=1), tiny.stock(base), []
    texts = [distillation_row(table, row).transcript for row in range(len(table))]
    for training in trainings:
        model = tiny.stock(base)
        model.load_state_dict(tiny.weights(training.trained.checkpoint(store)), strict=False)
        pairs = [(distributions(teacher, one), distributions(model, one)) for one in texts]
        found.append(sum((p.exp() * (p - q)).sum().item() for p, q in pairs))
    plain, repaired, anchored = found
    assert anchored < 0.8 * plain and repaired < 0.9 * plain
    history = store.read_json_in(trainings[1].name, "arena.json")["history"]
    assert history[0]["loss"] == pytest.approx(0, abs=1e-4)  # it starts as its own teacher


def test_the_grid_the_column_and_the_table(base, tmp_path):
    described = sweep(base, tmp_path, ["none", {"kind": ["kl", "replay"], "weight": 2}], eval={"max_tokens": 6})
    results, done = tiny.swept(described, tmp_path / "store")
    assert sum(isinstance(piece, Teaching) for piece in done) == 1
    whole = [row for row in results.rows if row.alpha == 1]
    assert [(row.anchor, row.trial_label) for row in whole] == [
        ("none", "lora rank=4"),
        ("kl", "lora rank=4 anchor=kl anchor_weight=2"),
        ("replay", "lora rank=4 anchor=replay anchor_weight=2"),
    ]
    table, (plain, anchored, _) = anchor_costs(results), [row for row in results.pooled if row.chosen]
    assert len(table.rows) == 2 and table.rows[0][:2] == [full_name(anchored), full_name(plain)]
    assert re.match("With it, the model .* the task, and .* general questions", table.rows[0][2])
    assert whole[1].general_probe.kl < whole[0].general_probe.kl and "An anchor is" in table.note


@pytest.mark.parametrize(
    ("anchor", "overrides", "expected"),
    [
        ("replay", ["train.anchor.weight=2"], [("replay", 2)]),
        (["none", "replay"], ["train.anchor.weight=2"], [None, ("replay", 2)]),
        ({"kind": ["none", "kl"], "weight": [1, 3]}, [], [None, ("kl", 1), ("kl", 3)]),
        ({"weight": 3}, ["train.anchor=none"], [None]),
    ],
)
def test_ways_to_write_an_anchor(base, tmp_path, anchor, overrides, expected):
    cells = tiny.inputs(sweep(base, tmp_path, anchor), *overrides).cells
    assert [x.anchor and (x.anchor.kind, x.anchor.weight) for x in cells] == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.anchor=KL", "train.anchor.kind"),
        ("train.anchor={wieght: 2}", "weight"),
        ("train.anchor={weight: -1}", "train.anchor.weight"),
        ("train.anchor=[]", "empty list"),
        ("train.anchor={data: nowhere.jsonl}", "nowhere.jsonl"),
        ("repair={anchor: none}", "change nothing"),
        ("repair={stpes: 3}", "steps"),
    ],
)
def test_a_bad_anchor_is_refused(base, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        tiny.inputs(sweep(base, tmp_path), override)


STOCK = [(name, {}) for name in ("dora", "pissa", "adalora", "oft", "miss", "vera", "ia3", "full")] + [
    ("lora", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "use_rslora": True}),
    ("lora", {"modules_to_save": ["lm_head", "norm"]}),
]


@pytest.mark.parametrize(("name", "options"), STOCK)
def test_a_repair_starts_at_a_stock_checkpoint_and_ends_as_one(base, tmp_path, name, options):
    tiny.stock_checkpoint(base, tmp_path / "tuned", name, **options)
    described = sweep(base, tmp_path, "none", methods=[], checkpoints=[str(tmp_path / "tuned")], repair={"steps": 3})
    (ready,) = trained(described, tmp_path / "store")
    repaired = Checkpoint.open(ready.checkpoint().source.location)
    assert repaired.manifest["history"][0]["loss"] == pytest.approx(0, abs=1e-4) and repaired.anchor == "repair"
    assert 0 < tiny.distance(tiny.weights(repaired), tiny.weights(ready.run.start.checkpoint)) < 0.05
    folder = repaired.source.location
    loaded = tiny.stock(folder) if name == "full" else peft.PeftModel.from_pretrained(tiny.stock(base), folder)
    repaired.load_into(merged := tiny.stock(base), Interpolate())
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(merged), atol=2e-3, rtol=0)


@pytest.mark.parametrize("trainer", ["peft", "ours in bfloat16"])
def test_a_repair_starts_at_pissa_whose_last_singular_value_ties_with_the_next(base, tmp_path, trainer):
    """Each decomposition then picks another vector, so only the checkpoint's own will do."""
    shutil.copytree(base, tied := tmp_path / "tied")
    weight = (model := tiny.stock(base)).model.layers[0].mlp.up_proj.weight
    u, s, vt = torch.linalg.svd(weight.data, full_matrices=False)
    s[4] = s[3]
    weight.data = u * s @ vt
    model.save_pretrained(tied)
    if trainer == "peft":
        tiny.stock_checkpoint(tied, tuned := tmp_path / "tuned", "pissa")
    else:
        described = sweep(tied, tmp_path, "none", methods=[{"name": "pissa", "rank": 4}])
        (first,) = trained(described, tmp_path / "first", "train.dtype=bfloat16")
        tuned = first.checkpoint().source.location
    described = sweep(tied, tmp_path, "none", methods=[], checkpoints=[str(tuned)], repair={"steps": 3})
    (ready,) = trained(described, tmp_path / "store")
    history = Checkpoint.open(ready.checkpoint().source.location).manifest["history"]
    assert history[0]["loss"] == pytest.approx(0, abs=1e-4)


def test_an_adapter_that_cannot_go_on_is_refused_before_any_work(base, tmp_path):
    tiny.stock_checkpoint(base, tmp_path / "tuned", "lora", rank_pattern={"q_proj": 2})
    with pytest.raises(InputError, match="rank_pattern: export it"):
        tiny.inputs(sweep(base, tmp_path, "none", methods=[], checkpoints=[str(tmp_path / "tuned")], repair=True))


@pytest.mark.parametrize(("limit", "count", "warns"), [(4, 8, False), (12, 6, True)])
def test_a_repair_never_trains_on_the_questions_that_report_it(base, tmp_path, limit, count, warns):
    tiny.stock_checkpoint(base, tmp_path / "tuned", "lora")
    described = sweep(base, tmp_path, "none", methods=[], data=None, checkpoints=[str(tmp_path / "tuned")], repair=True)
    inputs = tiny.inputs(described, f"eval.limit={limit}")
    material, (target,) = inputs.materials["custom", "task", "None"], inputs.benchmarks["custom"]["target"]
    assert len(material.conversations.chats) == count and bool(material.remark) == warns
    assert not set(material.conversations.chats) & {question.messages for question in target.questions[limit // 2 :]}


def test_the_repair_command_exports_its_winner_and_says_which_it_is(base, tmp_path, cli):
    described = sweep(base, tmp_path, "none")
    (ready,) = trained(described, tmp_path / "first", "train.steps=30")
    shutil.copytree(ready.checkpoint().source.location, tmp_path / "tuned")
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"say {n}"} for n in range(50, 70)])
    general = json.dumps(described["general"][0])
    sets = [f"lessons={json.dumps(LESSONS)}", "eval.max_tokens=6", "resources={cpus: 0.5, engines: 1}"]
    sets += ["variants=[{name: interpolate, alpha: [0.05, 1]}]"]
    status, output = cli(
        *("repair", "tuned", "--target", described["target"][0], "--general", general, "--prompts", prompts),
        *("--steps", 12, "--max-drop", 100, "--out", "best", *(word for x in sets for word in ("--set", x))),
    )
    assert status == 0, output
    (name,) = Store("arena-results").names("sweeps")
    rows = load_results(name).to_pylist()
    (winner,), (repaired,) = [row for row in rows if row["recommended"]], [x for x in rows if x["anchor"] == "repair"]
    assert repaired["kl_general"] < next(row for row in rows if row["alpha"] == 1)["kl_general"]
    assert f"wrote {winner['trial_label']} at {winner['point_label']} to best" in output
    assert (f"to export it anyway: arena-ray export '{name}:{repaired['trial']} " in output) == (winner is not repaired)
    expected = dict(Checkpoint.open(winner["checkpoint"]).merge(Interpolate(alpha=winner["alpha"])))
    assert tiny.distance(expected, {name: tiny.stock("best").state_dict()[name] for name in expected}) == 0


def test_a_repair_takes_its_prompts_from_every_target_in_turn(base, tmp_path):
    tiny.stock_checkpoint(base, tmp_path / "tuned", "lora")
    rows = {name: [{"prompt": f"{name} {n}", "answer": 7} for n in range(40)] for name in ("add", "say")}
    targets = [tiny.write_rows(tmp_path / f"{name}.jsonl", found) for name, found in rows.items()]
    described = sweep(base, tmp_path, "none", methods=[], data=None, checkpoints=[str(tmp_path / "tuned")], repair=True)
    inputs = tiny.inputs(described | {"target": targets}, "eval.limit=8")
    chats = inputs.task_prompts("custom", None).chats
    assert [chat[0].content[:3] for chat in chats] == ["add", "say"] * 8


def test_a_repair_goes_on_with_the_few_prompts_that_fit_and_is_refused_if_none_does(base, tmp_path):
    tiny.stock_checkpoint(base, tmp_path / "tuned", "lora")
    rows = [{"prompt": f"tell {n}" + "!" * 2000 * (n > 2)} for n in range(10)]
    repair = {"steps": 2, "prompts": tiny.write_rows(tmp_path / "prompts.jsonl", rows)}
    described = sweep(base, tmp_path, "none", methods=[], checkpoints=[str(tmp_path / "tuned")], repair=repair)
    (ready,) = trained(described, tmp_path / "store")
    assert ready.is_done() and len(ready.rows()) == 3
    tiny.write_rows(tmp_path / "prompts.jsonl", rows[3:])
    with pytest.raises(InputError, match="7 of the 7 rows"):
        tiny.prepared(described, tmp_path / "store")


def test_only_the_text_that_training_reads_is_written_and_a_repair_shares_it(base, tmp_path):
    described = sweep(base, tmp_path, repair={"steps": 2, "anchor": {"rows": 1}}, lessons=LESSONS | {"count": 999})
    described["eval"]["max_tokens"] = 40
    for steps, pages in ((12, 1), (40, 3)):
        anchored, repair = tiny.pieces(tiny.plan(described, tmp_path, f"train.steps={steps}"), Training)
        assert [page.count for page in anchored.needs] == [128] * pages
        assert repair.needs[-1] == anchored.needs[0]
    assert repair.needs[1].settings.reply_tokens == 40  # the tuned model's replies
