"""Base models: where they are, their tensors, their shape, and how a chat becomes their tokens."""
