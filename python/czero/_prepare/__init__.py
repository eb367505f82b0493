"""`czero prepare`: what zero_train leaves to pyarrow, `datasets` and transformers."""
