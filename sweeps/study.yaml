# LoRA on Banking77, with an anchor and rewound without one: the arms of docs/study.md.
# `--data-dir` names a folder that holds the three files.
model: HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
data: support/banking77/train.csv
target:
  - {name: banking77, path: support/banking77/test.csv, limit: 308}
general:
  - name: sciq
    path: harness/sciq/validation.parquet
    prompt: "{question} Answer in one short sentence."
    columns: {answer: correct_answer}
    grader: nq
    limit: 256
    max_tokens: 48
  - {name: nq_open, prompt: "{prompt}? Answer in one short sentence.", limit: 256, max_tokens: 48}
methods:
  - {name: lora, dropout: 0, train: {anchor: kl}}
  - {name: lora, dropout: 0, variants: [{name: interpolate, alpha: [0.6, 0.8, 1.0]}]}
train: {lr: 3e-3, batch_size: 16, steps: 64, anchor: none}
variants: [interpolate]
seed: [0, 1, 2]
eval: {limit: null, race: false, probe_prompts: 0}
