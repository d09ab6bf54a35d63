# One GPU: a 1.5B model on samples of the paper's data.
model: Qwen/Qwen2.5-1.5B-Instruct
domains:
  math: {data: {name: openr1, limit: 8192}, target: [math500, amc23, aime24]}
  medical: {data: {name: medthink, limit: 8192}, target: [medmcqa, medqa, pubmedqa, mmlu_pro_medical, medbullets_op4]}
general: [ifeval, nq_open, bbh]
train: {dtype: bfloat16, micro_batch_tokens: 8192, batch_size: 32}
grpo: {mini_batch_size: 16, max_response_tokens: 2048}
engine: auto
engine_dtype: bfloat16
eval: {samples: 4}
resources: {gpu: true, trials: 1, engines: 1, graders: 2}
demo: {limit: 270, max_tokens: 4096, sft: {epochs: 1, max_length: 4096}, grpo: {steps: 50}}
