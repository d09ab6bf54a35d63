# LoRA and OFT of matched size on Banking77, with and without an anchor. `benchmarks/study.py` searches each one's
# learning rate, and then runs three seeds. `--data-dir` names a folder that holds the two files.
model: HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
data: support/banking77/train.csv
target:
  - {name: banking77, path: support/banking77/test.csv, limit: 384, max_tokens: 16}
general:
  - name: sciq
    path: harness/sciq/validation.parquet
    prompt: "{question} Answer in a few words."
    columns: {answer: correct_answer}
    grader: nq
    limit: 320
    max_tokens: 24
  - {harness: arc_easy, limit: 320}
methods:
  - {name: lora, rank: 8, train: {lr: 3e-3}}
  - {name: oft, block_size: 32, train: {lr: 1e-3}}
train:
  batch_size: 16
  steps: 64
  anchor: [none, {kind: kl, weight: 0.5}]
lessons: {count: 256}
eval: {limit: null, probabilities: false}
analysis: {layers: [0, 10, 20, 29]}
