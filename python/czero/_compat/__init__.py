"""DeepSpeed's names, over czero's one engine."""
