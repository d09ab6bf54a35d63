# The paper's protocol in full, for 8 x H100 and up. Training and decoding keep their defaults, which are the paper's.
model: Qwen/Qwen2.5-7B
domains:
  math: {data: openr1, target: [math500, amc23, aime24]}
  medical:
    data: medthink
    target: [medmcqa, medqa, pubmedqa, mmlu_pro_medical, gpqa_medical, lancet, nejm, medbullets_op4, medbullets_op5,
             medxpertqa]
general: [ifeval, nq_open, bbh]
train: {dtype: bfloat16}
engine: vllm
engine_dtype: bfloat16
resources: {gpu: true, cpus: 8, workers: 8, zero: 3, trials: 4, engines: 32, graders: 12}
