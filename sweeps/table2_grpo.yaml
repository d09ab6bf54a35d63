# The GRPO half of the paper's Table 2.
published: true
domain: [math, medical]
algorithm: grpo
methods:
  - {name: full}
  - {name: oft, block_size: 32}
  - {name: lora, rank: 8}
profiles:
  paper:
    model: [Qwen/Qwen2.5-7B, meta-llama/Llama-3.2-3B-Instruct]
  cpu:
    methods:
      - {name: full, train: {lr: 1e-5}}
      - {name: oft, block_size: 32, train: {lr: 1e-4}}
      - {name: lora, rank: 8, train: {lr: 5e-4}}
