"""One step loop, and the SFT and GRPO objectives that run in it."""
