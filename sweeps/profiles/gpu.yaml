# The default wherever there is a GPU. The dtypes, the model for a file of yours, and how many trials and engines run
# at once follow from the cards: see docs/gpus.md. The model here is for the samples of the paper's data.
model: Qwen/Qwen2.5-1.5B-Instruct
domains:
  math: {data: {name: openr1, limit: 8192}, target: [math500, amc23, aime24]}
  medical: {data: {name: medthink, limit: 8192}, target: [medmcqa, medqa, pubmedqa, mmlu_pro_medical, medbullets_op4]}
general: [ifeval, nq_open, bbh]
train: {batch_size: 32}
grpo: {mini_batch_size: 16, max_response_tokens: 2048}
engine: auto
eval: {samples: 4}
resources: {gpu: true, graders: 2}
demo: {limit: 270, max_tokens: 4096, sft: {epochs: 1, max_length: 4096}, grpo: {steps: 50}}
