# GRPO on episodes with a tool. Each prompt shows one call, and then asks for the stock of another item.
data: {path: stock_questions.jsonl, holdout: 48, group_by: item}
algorithm: grpo
methods: [{name: lora, grpo: {lr: 2e-4}}, {name: oft, grpo: {lr: 5e-5}}]
grpo:
  environment: {name: "sweeps.warehouse:Warehouse", max_turns: 3}
  reward: "sweeps.warehouse:gives_the_count"
  max_response_tokens: 48
  steps: 16
  start: null
variants: [interpolate]
profiles:
  cpu: {chat: {template: tools.jinja}}
