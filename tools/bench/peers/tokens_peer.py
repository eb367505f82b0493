"""The tokenizers library's side of tokens.py. It takes and prints what tokens.c does."""

import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

BATCH_TEXTS = 4096

tokenizer = Tokenizer.from_pretrained(sys.argv[1])
texts = Path(sys.argv[2]).read_text().splitlines()
start = time.perf_counter()
batches = (texts[begin : begin + BATCH_TEXTS] for begin in range(0, len(texts), BATCH_TEXTS))
lengths = (
    len(ids)
    for batch in batches
    for ids in tokenizer.encode_batch_fast(batch, add_special_tokens=False)
)
print(sum(lengths), time.perf_counter() - start)
