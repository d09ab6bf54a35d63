# What `arena-ray sweep FILE` does, on 180 invented support tickets, with short anchor text and few general questions.
data: {path: support_tickets.csv, holdout: 48}
general: [facts, instructions, puzzles]
unanchored_run: true
lessons: {prompt_tokens: 14, reply_tokens: 8}
eval: {limit: 24, max_tokens: 12, probe_prompts: 0}
