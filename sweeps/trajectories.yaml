# The paper's Figure 6: the checkpoints of a run beside the interpolation path to its end.
domain: math
methods:
  - {name: full}
  - {name: oft, block_size: 32}
  - {name: lora, rank: 8}
train: {eval_steps: [20, 50, 100, 195, 390, 585]}
variants:
  - {name: interpolate, path: strength, alpha: [0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0]}
profiles:
  gpu:
    train: {eval_steps: [8, 16, 32, 64]}
  cpu:
    methods:
      - {name: full}
      - {name: oft, block_size: 32}
      - {name: lora, rank: 8, train: {lr: 1e-3}}
    train: {eval_steps: [2, 4, 8]}
    variants:
      - {name: interpolate, path: strength, alpha: [0.25, 0.5, 1.0]}
