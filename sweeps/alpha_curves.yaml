# The paper's Figures 4 and 5: two parameter budgets for each kind of update. Its OFT curves take the strength path.
domain: [math, medical]
methods:
  - {name: full}
  - {name: oft, block_size: [32, 128]}
  - {name: lora, rank: [8, 32]}
  - {name: miss, rank: [8, 64]}
  - {name: adalora, rank: 8}
  - {name: dora, rank: 8}
variants:
  - {name: interpolate, path: strength, alpha: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]}
profiles:
  cpu:
    domain: math
    methods:
      - {name: oft, block_size: [32, 64]}
      - {name: lora, rank: [8, 32], train: {lr: 1e-3}}
    variants:
      - {name: interpolate, path: strength, alpha: [0.2, 0.4, 0.6, 0.8, 1.0]}
