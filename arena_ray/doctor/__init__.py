"""What `arena-ray doctor` checks on a node. None of it needs Ray, and only an engine of that kind needs vLLM."""
