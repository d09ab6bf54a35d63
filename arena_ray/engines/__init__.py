"""The engines that generate and score: transformers and vLLM, behind one contract."""
