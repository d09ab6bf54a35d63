# The same two methods under both algorithms.
domain: math
algorithm: [sft, grpo]
methods:
  - {name: oft, block_size: 32}
  - {name: lora, rank: 8}
variants:
  - {name: interpolate, alpha: [0.5, 1.0]}
profiles:
  cpu:
    methods:
      - {name: oft, block_size: 32, sft: {lr: 2e-4}, grpo: {lr: 1e-4}}
      - {name: lora, rank: 8, sft: {lr: 1e-3}, grpo: {lr: 5e-4}}
    variants: [interpolate]
    target: [{name: word_problems, limit: 96}]
    analysis: {layers: [0, 10, 20, 29]}
