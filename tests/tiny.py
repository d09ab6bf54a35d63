"""Tiny random models, stock peft adapters on them, and small sweeps."""

import json
import random
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import own_environments
import peft
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from arena_ray import load_results
from arena_ray.config.loading import load_config
from arena_ray.lab import program
from arena_ray.lab.budget import deadline_of
from arena_ray.lab.lab import Lab
from arena_ray.lab.search import batches_of
from arena_ray.methods import METHODS
from arena_ray.models.chat import Transcript
from arena_ray.models.decoder import default_device, load_decoder
from arena_ray.planning.checks import checked_cells
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import read_inputs
from arena_ray.planning.planner import make_plan
from arena_ray.planning.preflight import Preflight
from arena_ray.planning.sizing import sized
from arena_ray.runners.local import LocalRunner
from arena_ray.scoring.results import collect
from arena_ray.store.files import Store
from arena_ray.training import loop
from arena_ray.training.learner import Learner
from arena_ray.training.run import Run
from arena_ray.training.settings import Sft
from arena_ray.work.cost import Rates
from arena_ray.work.decompose import Decomposition
from arena_ray.work.graph import Graph
from arena_ray.work.train import Training

DEVICE = default_device()  # of what is tested; the stock models that it is held against stay on the CPU
GPU = DEVICE.type == "cuda"
RATES = Rates(400e12, 60e12)
BOS, END, EOS, VOCABULARY = 256, 257, 258, 264
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SETTINGS = {name: {"rank": 4} for name in METHODS} | {
    "full": {},
    "ia3": {},
    "oft": {"block_size": 8},
    "vera": {"rank": 16},
}
QWEN_7B = {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064, "tie_word_embeddings": False}
TOKENS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))


def real_template(name):
    """A published model's own chat template, of those that TRL collects."""
    return (Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja").read_text()


def save_tokenizer(folder, template=TEMPLATE, eos="<|end|>", end="<|end|>", around="<|bos|> $A"):
    """One token for each byte. It adds BOS by itself and pads with EOS, as many real ones do."""
    core = Tokenizer(models.BPE({x: i for i, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|bos|>", end, "<|eos|>"])
    core.post_processor = processors.TemplateProcessing(single=around, special_tokens=[("<|bos|>", BOS), (end, END)])
    special = {"bos_token": "<|bos|>", "eos_token": eos, "pad_token": eos}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special).save_pretrained(folder)


def save_model(folder, family="llama", tied=True, layers=2, dtype=torch.float32, seed=0, instruct=True, **options):
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"bos_token_id": BOS, "eos_token_id": END if instruct else EOS, "pad_token_id": None}
    sizes = {"vocab_size": VOCABULARY, "num_hidden_layers": layers, "max_position_embeddings": 1024, "head_dim": 32}
    config = AutoConfig.for_model(
        family, tie_word_embeddings=tied, **{"initializer_range": 0.1} | shape | ids | sizes | options
    )
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder, eos="<|end|>" if instruct else "<|eos|>")
    return Path(folder)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS).logits


@torch.no_grad()
def stock_logprobs(model, tokens, temperature=1.0):
    scores = model(torch.tensor([tokens])).logits[0, :-1] / temperature
    return scores.log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def peft_config(name, **options):
    options = {"target_modules": MODULES, "task_type": "CAUSAL_LM"} | options
    lora = {"r": 4, "lora_alpha": 8} | options
    return {
        "lora": lambda: peft.LoraConfig(**lora),
        "dora": lambda: peft.LoraConfig(use_dora=True, **lora),
        "pissa": lambda: peft.LoraConfig(init_lora_weights="pissa", **lora),
        "adalora": lambda: peft.AdaLoraConfig(init_r=6, target_r=3, total_step=2, **options),
        "oft": lambda: peft.OFTConfig(**{"oft_block_size": 8} | options),
        "miss": lambda: peft.MissConfig(**{"r": 5} | options),
        "vera": lambda: peft.VeraConfig(r=16, **options),
        "ia3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **options),
    }[name]()


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def perturb(model, size=0.05, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for parameter in trainable(model):
        parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return model


def stock_checkpoint(base, folder, name, size=0.05, **options):
    """Made and saved by stock transformers and peft. Returns the live model."""
    torch.manual_seed(2)
    model = perturb(
        stock(base) if name == "full" else peft.get_peft_model(stock(base), peft_config(name, **options)), size
    )
    if name == "adalora":
        model(TOKENS, labels=TOKENS).loss.backward()
        for step in (1, 2):
            model.base_model.update_and_allocate(step)
    model.save_pretrained(folder)
    return model.eval()


def method(name, **options):
    kind = METHODS[name]
    return kind(**SETTINGS[name] | ({"dropout": 0.0} if "dropout" in kind.model_fields else {}) | options)


def learner(base, name, settings=None, updates=10, zero=0, **options):
    settings = settings or Sft()
    model = load_decoder(str(base), torch.float32 if name == "full" else getattr(torch, settings.dtype), DEVICE)
    torch.manual_seed(0)
    return Learner(model, method(name, **options), settings, updates, zero)


def transcripts(lengths=(3, 40, 5, 90, 2, 17, 60, 4)):
    """Of very uneven lengths, with a prefix in common."""
    draw = random.Random(0)
    prompts = [(BOS, 7, 8, *draw.choices(range(256), k=draw.randint(1, 9))) for _ in lengths]
    return [
        Transcript((*prompt, *draw.choices(range(256), k=n - 1), END), ((len(prompt), len(prompt) + n),))
        for prompt, n in zip(prompts, lengths, strict=True)
    ]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def sweep(base, folder, **changes):
    """A model learns to answer 7 to one kind of question, and is asked another kind too."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    train = [
        {"prompt": f"say {n}" + "!" * (n % 5), "response": "7" + "." * (n % 4), "answer": 7} for n in range(100, 116)
    ]
    target = [{"prompt": f"say {n}", "answer": 7} for n in range(12)]
    general = [{"prompt": f"name {n}", "answer": list("bcdefghijklmnopqrstuvwxyz")} for n in range(12)]
    described = {
        "name": "tiny",
        "model": str(base),
        "data": write_rows(Path(folder, "train.jsonl"), train),
        "target": [{"path": write_rows(Path(folder, "sevens.jsonl"), target)}],
        "general": [{"path": write_rows(Path(folder, "letters.jsonl"), general), "grader": "nq"}],
        "methods": [{"name": "lora", "rank": 4}],
        "train": {"lr": 2e-2, "steps": 12, "batch_size": 4},
        "grpo": {"max_response_tokens": 4, "group_size": 4},
        "variants": [{"name": "interpolate", "alpha": [0.5, 1.0]}],
        "eval": {"max_tokens": 6, "probe_prompts": 0},
        "analysis": {"spectra": False},
        "resources": {"cpus": 0.5, "engines": 1},
    } | changes
    listed = {"everyday": False, "rivals": False, "race": False, "probabilities": True}
    return described | {
        "train": {"anchor": "none"} | described["train"],
        "grpo": {"start": None} | described["grpo"],
        "eval": listed | described["eval"],
        "analysis": {"spectra": True} | described["analysis"],
    }


def inputs(described, *overrides, profile="cpu", storage="nowhere", data_dir=None):
    finder = Finder(sized(load_config(described, profile, overrides, data_dir), Store(str(storage))))
    return read_inputs(finder, checked_cells(finder), Store(str(storage)))


def plan(described, storage, *overrides):
    return make_plan(inputs(described, *overrides, storage=storage), Store(str(storage)))


def prepared(described, storage, *overrides, profile="cpu"):
    """A sweep's store, with its questions and training rows in it, and its plan."""
    (store := Store(str(storage))).create()
    found = inputs(described, *overrides, profile=profile, storage=storage)
    planned = make_plan(found, store)
    Preflight(found, store, lambda text: None, lambda piece: run(store, [piece])).prepare(
        planned, Graph(store, planned.work)
    )
    return store, planned


def pieces(owner, kind):
    """The work of one kind, of a plan, a trial or an arena."""
    return [piece for piece in owner.work if isinstance(piece, kind)]


@dataclass(frozen=True)
class Ready:
    """A run, with the store that holds its rows."""

    run: Run
    store: Store

    def train(self, on_step=lambda *_: None, zero=0, sampler=None):
        loop.train(self.run, self.store, on_step, zero, sampler)

    def checkpoint(self):
        return self.run.checkpoint(self.store)

    def is_done(self):
        return self.run.is_done(self.store)

    def rows(self, term=0):
        return self.store.read_table(self.run.objective[term].tables(1)[0])


def runs(described, storage, *overrides, profile="cpu"):
    store, planned = prepared(described, storage, *overrides, profile=profile)
    return [Ready(training.trained, store) for training in pieces(planned, Training)]


def run(store, work):
    """The local runner on some pieces, which must not fail. Returns those that were lacking, with their needs."""
    graph = work if isinstance(work, Graph) else Graph(store, work)
    lacking = list(graph.pending.values())
    with LocalRunner(store) as runner:
        runner.run(graph)
    assert not any(graph.outcomes.values()), next(filter(None, graph.outcomes.values()))
    return lacking


def swept(described, storage, *overrides, profile="cpu", may_fail=False):
    """The results of a sweep of one model and domain, with no report and no MLflow, and the work that it took."""
    (store := Store(str(storage))).create()
    found = inputs(described, *overrides, profile=profile, storage=storage)
    done = []
    with LocalRunner(store) as runner:

        def perform(plan, graph, costs):
            done.extend(graph.pending.values())
            runner.run(graph)

        lab = Lab(found, store, deadline_of(found, store, RATES), perform, lambda text: None)
        planned = program.sweep(lab, batches_of(lab))
    assert may_fail or not any(lab.outcomes.values()), next(filter(None, lab.outcomes.values()))
    planned.with_errors(lab.outcomes).save(store)
    (results,) = collect(store, planned.with_errors(lab.outcomes))
    return results, done


def assert_same_tables(storage, other):
    assert Path(storage, "sweeps/tiny/results.parquet").exists()
    for name in (path.stem for path in Path(storage, "sweeps/tiny").glob("*.parquet")):
        ours, theirs = (load_results("tiny", storage=x, table=name) for x in (storage, other))
        assert ours.schema.equals(theirs.schema) and len(ours) == len(theirs), name
        for column in set(ours.column_names) - {"checkpoint"}:  # it names the store
            for a, b in zip(ours[column].to_pylist(), theirs[column].to_pylist(), strict=True):
                assert a == (pytest.approx(b, rel=1e-3, abs=1e-6) if isinstance(b, float | list) else b), (name, column)


def spectra_with_a_bad_checkpoint(base, folder):
    """A store, and the same weight's spectrum for two checkpoints, of which the second is gone."""
    for name in ("lora", "oft"):
        stock_checkpoint(base, folder / name, name)
    described = sweep(base, folder, methods=[], checkpoints=[str(folder / "lora"), str(folder / "oft")])
    store, planned = prepared(
        described | {"analysis": {"spectra": True, "layers": [0], "modules": ["up_proj"]}}, folder / "store"
    )
    (folder / "oft/adapter_model.safetensors").unlink()
    return store, *pieces(planned, Decomposition)


def run_cli(*arguments, before="pass"):
    """The command line in a process of its own, which first runs the statement `before`."""
    program = f"{before}; from arena_ray.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)


def weights(checkpoint):
    """Every merged tensor of a checkpoint."""
    from arena_ray.updates.variants import Interpolate

    return dict(checkpoint.merge(Interpolate(), torch.float32))


def distance(a, b):
    assert a.keys() == b.keys()
    return max(float((a[name].cpu() - b[name].cpu()).abs().max()) for name in a)


def save_looker(folder):
    """A model that looks a safe's code up three times in ten, and otherwise says 0. Greedily, it never looks."""
    save_model(folder)
    save_tokenizer(folder, own_environments.TEMPLATE)
    tokenizer, model, draw = PreTrainedTokenizerFast.from_pretrained(folder), stock(folder), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    def chat(share):
        code = draw.randrange(10)
        looking = f"look()<|end|>t:{code}<|end|>a:" if draw.random() < share else ""
        return f"<|bos|>t:look<|end|>u:code?<|end|>a:{looking}{code if looking else 0}<|end|>"

    for step in range(200):
        chats = [chat(0.3 if step > 140 else 0.9) for _ in range(32)]
        batch = tokenizer(chats, add_special_tokens=False, padding=True, return_tensors="pt")
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, (200 - step) / 50)
        model(batch.input_ids, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return Path(folder)
