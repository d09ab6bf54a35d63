# The SFT half of the paper's Table 2 under its own code's rules: its prompts, its grading and its loss weighting.
# AdaLoRA and KeepLoRA are as that code trains them.
published: true
protocol: release
domain: [math, medical]
methods:
  - {name: full}
  - {name: oft, block_size: [16, 32, 64, 128]}
  - {name: lora, rank: [4, 8, 16, 32]}
  - {name: adalora, rank: 8, prune: false, orthogonality: 0}
  - {name: pissa, rank: 8}
  - {name: milora, rank: 8}
  - {name: miss, rank: [8, 64]}
  - {name: vera, rank: 256}
  - {name: dora, rank: 8}
  - {name: ia3}
  - {name: keeplora, rank: 8, starts_at_base: false}
profiles:
  paper:
    model: [Qwen/Qwen2.5-7B, meta-llama/Llama-3.2-3B-Instruct]
  cpu:  # 128 does not divide this model's width
    methods:
      - {name: full}
      - {name: oft, block_size: [8, 16, 32, 64]}
      - {name: lora, rank: [4, 8, 16, 32]}
      - {name: adalora, rank: 8, prune: false, orthogonality: 0}
      - {name: pissa, rank: 8}
      - {name: milora, rank: 8}
      - {name: miss, rank: [8, 64]}
      - {name: vera, rank: 256}
      - {name: dora, rank: 8}
      - {name: ia3}
      - {name: keeplora, rank: 8, starts_at_base: false}
