# OFT's block sizes x learning rates x alphas, with LoRA beside it.
domain: math
methods:
  - {name: oft, block_size: [16, 32, 64, 128]}
  - {name: lora, rank: 8, lora_alpha: 16, train: {lr: 2e-4}}
train: {lr: [1e-4, 2e-4]}
variants:
  - {name: interpolate, alpha: [0.2, 0.4, 0.6, 0.8, 1.0]}
  - {name: safe_rho}
eval: {race: true}
profiles:
  cpu:
    methods:
      - {name: oft, block_size: [16, 32]}
      - {name: lora, rank: 8, train: {lr: 1e-3}}
    variants:
      - {name: interpolate, alpha: [0.25, 0.5, 1.0]}
      - {name: safe_rho}
    eval: {limit: 32}
    analysis: {layers: [0, -1]}
