# LoRA, OFT, and LoRA with an anchor, each at three amounts of its update.
domain: math
methods:
  - {name: lora, rank: 8}
  - {name: oft, block_size: 32}
  - {name: lora, rank: 8, train: {anchor: kl}}
variants:
  - {name: interpolate, alpha: [0.25, 0.5, 1.0]}
eval: {race: true}
profiles:
  cpu:
    methods:
      - {name: lora, rank: 8, train: {lr: 2e-3}}
      - {name: oft, block_size: 32, train: {lr: 4e-4}}
      - {name: lora, rank: 8, train: {lr: 2e-3, anchor: kl}}
    domains: {math: {target: [word_problems_large]}}
    eval: {limit: null}
    analysis: {layers: [0, -1]}
