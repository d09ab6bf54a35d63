# LoRA and OFT on Banking77. `--data-dir` names a folder that holds `support/banking77/train.csv`.
data: {path: support/banking77/train.csv, holdout: 300}
methods:
  - {name: lora, train: {lr: 2e-3, steps: 200}}
  - {name: oft, train: {lr: 1e-3, steps: 100}}
train: {batch_size: 16}
variants: [{name: interpolate, alpha: [0.2, 0.4, 0.55, 0.7, 1.0]}]
eval: {max_tokens: 24, race: true}
analysis: {spectra: false}
