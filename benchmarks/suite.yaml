# A LoRA on twelve intents of Banking77, from healthy to collapsed. `benchmarks/suite.py` runs it.
data: {path: tickets.csv, holdout: 128}
methods: [lora]
train: {lr: 2e-3, steps: 56, batch_size: 16}
variants: [{name: interpolate, alpha: [0.1, 0.16, 0.21, 0.27, 0.35, 0.5, 1.0]}]
general:
  - facts
  - instructions
  - puzzles
  - name: sciq
    path: harness/sciq/validation.parquet
    prompt: "{question} Answer in one short sentence."
    columns: {answer: correct_answer}
    grader: nq
    limit: 128
    max_tokens: 20
  - {name: nq_open, prompt: "{prompt}? Answer in one short sentence.", limit: 128, max_tokens: 20}
eval: {max_tokens: 16, probe_prompts: 0, probabilities: false}
analysis: {spectra: false}
