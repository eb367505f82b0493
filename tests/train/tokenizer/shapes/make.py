"""Trains a small tokenizer in the shape of each family, and records what the libraries make of
the texts in ../small/expected.json and some more. Needs tokenizers, transformers and sentencepiece.

Most are trained without splitting the texts, so that a wrong split gives other ids.
"""

import io
import json
import shutil
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

HERE = Path(__file__).parent
TEXTS = [
    *json.loads((HERE.parent / "small/expected.json").read_text())["texts"],
    "<s>The ranks</s> share<s> the </s>state<unk>. [CLS]a [MASK]s, [SEP] <|begin|>x",
    "\u0130stanbul \u00c5 A\u030a \u212b \u1e9b\u0323 a\u0301\u0323 \ufb01 "
    "\u03a3\u0391\u03a3 \u1c89",
    "\u1112\u1161\u11ab \uac00\u11a7 \u0958! x\u1df9\u0323 \uff76\uff9e \u2581 \u2581\u2581the",
    "a\x01b\x0bc\ufffdd\u00ade $5 a^b \u00bfno? \u2e43 ...\n\n/ ?!\r\nHTMLParser 12345678",
    "The Weights, the WEIGHTS and the we\u0301ights; " + "a" * 101 + " " + "a" * 100,
    "\u9f98\u9f98 \U0001f9ff the\u9f98\u0f00a",  # Not trained on.
]
TRAINING = TEXTS[:-1] * 2
PAIRS = [(1, None, 8), (1, 2, 200), (1, 2, 16), (2, 1, 17), (4, 2, 24), (1, 1, 13), (0, 1, 9)]
SIGN = "\u2581"
TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}" + TAIL
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + TAIL
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMO = rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*|\p{{N}}"
NEMO += TAIL.replace(r"[\r\n]*", r"[\r\n/]*")
O200K = NEMO.replace(r"\p{N}|", r"\p{N}{1,3}|")
for times in "+*":
    O200K = O200K.replace(f"{LOWER}{times}|", f"{LOWER}{times}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|")
BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def begins_with(tokenizer, token):
    pair, ids = f"{token} $A {token}:1 $B:1", [(token, tokenizer.token_to_id(token))]
    return processors.TemplateProcessing(f"{token} $A", pair, ids)


def byte_level(texts, size, specials, pattern=None, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    whole = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = whole
    options = {"initial_alphabet": whole.alphabet(), "max_token_length": 8, "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=specials, **options)
    tokenizer.train_from_iterator(texts, trainer)
    if ignore_merges:  # So that some tokens cannot be reached by merging.
        definition = json.loads(tokenizer.to_str())
        del definition["model"]["merges"][::3]
        tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    if pattern:
        tokenizer.pre_tokenizer = pre.Sequence([pre.Split(Regex(pattern), "isolated"), whole])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def by_characters(texts, size, normalizer, splitter, n_bytes=256, normalized=False):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = norm.Replace(" ", SIGN)
    specials = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(n_bytes)]
    options = {"limit_alphabet": size // 8, "max_token_length": 8, "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=specials, **options)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer = Tokenizer(tokenizer.model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.add_special_tokens([AddedToken(t, normalized=normalized) for t in specials[:3]])
    tokenizer.post_processor = begins_with(tokenizer, "<s>")
    steps = [decoders.Replace(SIGN, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return tokenizer


def word_pieces(texts, size, lowercase):
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer = norm.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre.BertPreTokenizer()
    options = {"special_tokens": BERT_TOKENS, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.WordPieceTrainer(vocab_size=size, **options))
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece(cleanup=False)
    return tokenizer


def train(texts, size):
    legacy = norm.Sequence([norm.Prepend(SIGN), norm.Replace(" ", SIGN)])
    folded = norm.Sequence([norm.NFKC(), norm.Lowercase()])
    roberta_tokens = ["<s>", "<pad>", "</s>", "<unk>", AddedToken("<mask>", lstrip=True)]
    after_spaces = pre.Split(" ", "merged_with_previous")
    shapes = {
        "llama2": by_characters(texts, size, legacy, None, normalized=True),
        "mistral": by_characters(texts, size, None, pre.Metaspace(SIGN, "first", split=False)),
        "few-bytes": by_characters(texts, size, folded, pre.Metaspace(), n_bytes=208),
        "llama3": byte_level(texts, size, ["<|begin|>"], LLAMA3, ignore_merges=True),
        "qwen2": byte_level(texts, size, ["<|endoftext|>"], QWEN2),
        "nemo": byte_level(texts, size, ["<s>"], NEMO),
        "phi4-mini": byte_level(texts, size, ["<|endoftext|>"]),
        "gemma3": by_characters(texts, size, norm.Replace(" ", SIGN), after_spaces),
        "after-spaces": by_characters(
            texts,
            size,
            None,
            pre.Sequence([after_spaces, pre.Metaspace(SIGN, "never", split=False)]),
        ),
        "own-regex": byte_level(texts, size, [], r"(?<=a)\S\s|\d{2}|[a-f.]+(?= )|\P{L}"),
        "roberta": byte_level(texts, size, roberta_tokens),
        "bert": word_pieces(texts, size, lowercase=True),
        "bert-cased": word_pieces(texts, size, lowercase=False),
    }
    steps = [processors.ByteLevel(), begins_with(shapes["llama3"], "<|begin|>")]
    shapes["llama3"].post_processor = processors.Sequence(steps)
    steps = [
        pre.Split(Regex(O200K), "removed", invert=True),
        pre.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    shapes["phi4-mini"].pre_tokenizer = pre.Sequence(steps)
    shapes["qwen2"].normalizer = norm.NFC()
    shapes["roberta"].post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    shapes["bert"].add_tokens(["W\u00e9ights", "state, and", AddedToken("cat", single_word=True)])
    return shapes


def train_sentencepiece(texts, size):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["<mask>"],
        minloglevel=2,
    )
    return model.getvalue()


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def new_folder(name):
    shutil.rmtree(HERE / name, ignore_errors=True)
    (HERE / name).mkdir()
    return HERE / name


def record(folder, tokenizer, **more):
    ids = [tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS]
    wrapped = []
    for first, second, limit in PAIRS:
        tokenizer.enable_truncation(limit, direction=more.get("side", "right"))
        row = tokenizer.encode(TEXTS[first], None if second is None else TEXTS[second])
        wrapped.append([first, second, limit, row.ids, row.type_ids])
    decoded = tokenizer.decode(ids[1] + ids[7], skip_special_tokens=False)
    expected = {"ids": ids, "wrapped": wrapped, "decoded": decoded, **more}
    expected["n_ids"] = max(tokenizer.get_vocab().values()) + 1
    (folder / "expected.json").write_text(compact(expected) + "\n")


def record_older(folder, **config):
    (folder / "tokenizer_config.json").write_text(compact(config) + "\n")
    t = AutoTokenizer.from_pretrained(folder)
    if not t.backend_tokenizer.pre_tokenizer.pre_tokenize_str(" "):
        t.backend_tokenizer.decoder = decoders.WordPiece(cleanup=False)
    roles = [t.bos_token_id, t.eos_token_id, t.pad_token_id, t.mask_token_id]
    more = {"roles": [-1 if one is None else one for one in roles], "side": t.truncation_side}
    record(folder, t.backend_tokenizer, special=sorted(t.all_special_ids), **more)


def main():
    (HERE / "texts.json").write_text(json.dumps({"texts": TEXTS}, indent=0) + "\n")
    shapes = train(TRAINING, 520)
    for name, tokenizer in shapes.items():
        folder = new_folder(name)
        (folder / "tokenizer.json").write_text(tokenizer.to_str() + "\n")
        record(folder, tokenizer)
    for name, config in {
        "qwen2": {"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": True},
        "roberta": {"tokenizer_class": "RobertaTokenizer", "truncation_side": "left"},
        "bert-cased": {"tokenizer_class": "BertTokenizer", "do_lower_case": False},
    }.items():
        folder = new_folder(f"older-{name}")
        shapes[name].model.save(str(folder))
        record_older(folder, **config)
    folder = new_folder("older-llama")
    (folder / "tokenizer.model").write_bytes(train_sentencepiece(TRAINING, 560))
    record_older(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True)


if __name__ == "__main__":
    main()
