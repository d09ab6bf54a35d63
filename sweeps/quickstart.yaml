# What `arena-ray sweep FILE` does, on 180 invented support tickets and with few general questions.
data: {path: support_tickets.csv, holdout: 48}
general: [{name: facts, limit: 32}, {name: instructions, limit: 32}, {name: puzzles, limit: 32}]
eval: {max_tokens: 12, probe_prompts: 0}
