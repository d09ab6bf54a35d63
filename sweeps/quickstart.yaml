# What `arena-ray sweep FILE` does, on 180 invented support tickets and with few questions.
data: {path: support_tickets.csv, holdout: 48}
eval: {limit: 32, max_tokens: 12, probe_prompts: 0}
