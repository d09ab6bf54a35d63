"""Everyday prompts for an anchor to train on. They are model-written, and none of them is a benchmark's.

Left to itself, a base writes prompts like its own training data, which are long exercises. A fine-tune that has seen
only those takes any short, personal message for one of its task.
"""

from importlib.resources import files

PROMPTS = tuple(files(__package__).joinpath("small_talk.txt").read_text(encoding="utf-8").splitlines())
