"""The usual names of a data file's columns, by what they hold. Of several in one row, the first counts."""

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "problem", "instruction", "query", "input", "text", "sentence")
PARTS = r"subject|title|headline|body|description|content|abstract|premise|hypothesis|(sentence|text|question)_?[12ab]"
"""Beside a column of labels, these are all parts of what is to be labelled."""
CONTEXTS = ("input", "context", "passage")
HISTORIES = ("history", "chat_history")
SYSTEMS = ("system", "system_prompt", "system_message")
RESPONSES = ("response", "completion", "output", "solution")
REASONING = ("reasoning_content", "reasoning", "thinking")
ANSWERS = ("answer", "reward_model.ground_truth.target", "reward_model.ground_truth", "ground_truth", "target", "label")
CLASSES = ("category", "intent", "class", "sentiment", "label_text", "labels", "tags", "categories", "intents")
"""These hold the answer only in a file that has neither an answer nor a reply."""
OPTION_ANSWERS = ("answer_idx", *ANSWERS, "answerkey", "answer_index")
CONVERSATION_IDS = ("conversation_id", "thread_id", "chat_id", "session_id", "dialogue_id", "ticket_id")
IDS = r"(.*_)?(id|uuid|index|key|no)"
