# A plain and an anchored LoRA on twelve intents of Banking77, from healthy to collapsed. `benchmarks/suite.py` runs it.
data: {path: tickets.csv, holdout: 300}
methods: [lora]
train: {lr: 2e-3, steps: 80, batch_size: 16, anchor: [none, kl]}
variants: [{name: interpolate, alpha: [0.1, 0.2, 0.3, 0.5, 1.0]}]
general:
  - facts
  - instructions
  - puzzles
  - name: sciq
    path: harness/sciq/validation.parquet
    prompt: "{question} Answer in one short sentence."
    columns: {answer: correct_answer}
    grader: nq
    limit: 256
    max_tokens: 24
  - {name: nq_open, prompt: "{prompt}? Answer in one short sentence.", limit: 256, max_tokens: 24}
analysis: {spectra: false}
