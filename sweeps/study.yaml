# Every method on real mathematics, scored on samples of real benchmarks, at a size that two cores can run.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: asdiv
target:
  - {name: svamp, prompt: "{body} {question}", limit: 192, max_tokens: 160}
general:
  - {name: ifeval, limit: 64, max_tokens: 128}
  - {name: nq_open, limit: 128, max_tokens: 32}
domain: math
methods:
  - {name: full, train: {lr: 1e-4}}
  - {name: oft, block_size: 32, train: {lr: 2e-4}}
  - {name: lora, rank: 8, train: {lr: 1e-3}}
  - {name: adalora, rank: 8, train: {lr: 3e-3}}
  - {name: dora, rank: 8, train: {lr: 1e-3}}
  - {name: pissa, rank: 8, train: {lr: 2e-4}}
  - {name: milora, rank: 8, train: {lr: 1e-3}}
  - {name: miss, rank: 8, train: {lr: 5e-4}}
  - {name: vera, rank: 256, train: {lr: 2e-2}}
  - {name: ia3, train: {lr: 5e-3}}
train: {batch_size: 16, steps: 32}
variants:
  - {name: interpolate, alpha: [0.3, 0.6, 1.0]}
  - {name: min_rho}
analysis: {layers: [0, 10, 20, 29]}
