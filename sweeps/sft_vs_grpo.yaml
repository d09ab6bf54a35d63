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
      - {name: oft, block_size: 32, sft: {lr: 2e-4}, grpo: {lr: 7e-5}}
      - {name: lora, rank: 8, sft: {lr: 1e-3}, grpo: {lr: 5e-4}}
    grpo:
      batch_size: 16
      mini_batch_size: 16
      group_size: 4
      temperature: 0.85
      max_response_tokens: 40
      steps: 30
      schedule: cosine
    variants: [interpolate]
    target: [{name: word_problems, limit: 256}]
    analysis: {layers: [0, -1]}
