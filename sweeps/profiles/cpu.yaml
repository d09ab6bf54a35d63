# Any laptop: a 135M model on the built-in tasks.
model: HuggingFaceTB/SmolLM2-135M-Instruct
domains:
  math: {data: word_problems, target: [word_problems]}
  medical: {data: clinical, target: [clinical]}
general: [facts, instructions, puzzles]
sft: {batch_size: 8, checkpoint_every: 25}
grpo: {batch_size: 4, mini_batch_size: 4, max_response_tokens: 128, checkpoint_every: 4}
lessons: {count: 256, prompt_tokens: 20, reply_tokens: 28}
engine: transformers
eval: {samples: 2, shard_size: 64, probe_prompts: 8, probe_tokens: 16}
resources: {trials: 2, engines: 2}
demo:
  limit: 48
  max_tokens: 256
  sft: {steps: 16, max_length: 1024}
  grpo: {steps: 16, max_response_tokens: 48}
