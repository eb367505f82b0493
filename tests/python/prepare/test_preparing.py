"""`czero prepare`, and zero_train with data that needs it."""

import io
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import tokenizers
from dataset_hub import NAME, DatasetHub

from czero._ffi._load import program_path
from czero._prepare import _arrow, _cache, _hub, _rows
from czero._prepare._report import RefusalError, Reporter

ROOT = Path(__file__).parents[3]
TOOL_TEMPLATE = ROOT / "examples/tool_calls.jinja"
CHATML = (
    "{% for message in messages %}{{'<|im_start|>' + message['role'] + '\n' + message['content'] "
    "+ '<|im_end|>' + '\n'}}{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\n' }}{% endif %}"
)
UNKNOWN_CHATML = "{# The same, but not to czero. #}" + CHATML


def exchange(question, answer, **more):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]


def calling(**arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": exchange("q", None, tool_calls=[call]), "tools": "[]"}


def parquet(rows, **classes):
    features = {name: {"_type": "ClassLabel", "names": names} for name, names in classes.items()}
    about = {"huggingface": json.dumps({"info": {"features": features}})} if classes else None
    file = io.BytesIO()
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    pq.write_table(table.replace_schema_metadata(about), file)
    return file.getvalue()


class Place:
    """A folder with a tiny model, in which the commands run."""

    def __init__(self, folder):
        self.folder = folder
        self.model = shutil.copytree(ROOT / "tools/demo/small-model", folder / "model")
        self.tokenizer = tokenizers.Tokenizer.from_file(str(self.model / "tokenizer.json"))
        self.tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        self.tokenizer.save(str(self.model / "tokenizer.json"))
        config = json.loads((self.model / "config.json").read_text())
        sizes = {"vocab_size": 260, "n_positions": 256, "n_embd": 12, "n_layer": 1}
        self.write("model/config.json", json.dumps(config | sizes))
        self.write("model/chat_template.jinja", CHATML)
        own = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "CZERO_CACHE"))}
        self.variables = own | {
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "CZERO_PYTHON": sys.executable,
            "OMP_NUM_THREADS": "1",
        }

    def write(self, name, content):
        if isinstance(content, list):
            content = "".join(f"{json.dumps(row)}\n" for row in content)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def run(self, command, *words, status=0, **variables):
        result = subprocess.run(
            [*command, "--config_name", "model", *map(str, words)],
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
            check=False,
            timeout=120,
        )
        assert result.returncode == status, result.stderr
        self.log = result.stderr
        return result.stderr

    def train(self, *words, **options):
        return self.run([program_path("zero_train")], "--device", "cpu", *words, **options)

    def prepare(self, *words, **options):
        return self.run([sys.executable, "-m", "czero", "prepare"], *words, **options)

    def rows(self, *words, **variables):
        self.prepare(*words, "--output_file", "rows.jsonl", **variables)
        return list(map(json.loads, (self.folder / "rows.jsonl").read_text().splitlines()))

    def learnt(self, *words, **variables):
        labels = [row["labels"] for row in self.rows(*words, **variables)]
        return [self.tokenizer.decode([i for i in ids if i >= 0], False) for ids in labels]


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


@pytest.fixture
def hub(place):
    server = DatasetHub()
    place.variables |= {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0"}
    yield server
    server.shutdown()
    server.server_close()


def test_a_table_gives_back_the_rows_that_it_was_made_from():
    rows = [
        {"call": {"city": "Ås"}, "tools": [{"a": None}], "ids": [1, 2], "label": 1},
        {"call": {"days": 2}, "tools": None, "ids": [], "label": None},
    ]
    about = {"info": {"features": {"label": {"_type": "ClassLabel"}}}}
    columns = {
        "call": [row["call"] for row in rows],
        "tools": pa.array(['[{"a": null}]', None], pa.json_()),
        "ids": [row["ids"] for row in rows],
        "label": [1, -1],
        "image": [{"bytes": b"\xff"}] * 2,
    }
    table = pa.table(columns, metadata={"huggingface": json.dumps(about)})
    assert list(map(json.loads, b"".join(_arrow.json_lines(table)).splitlines())) == rows


def test_each_format_is_known_by_its_content_and_a_changed_file_is_read_again(place):
    name = "-$(touch x) 'a\".data"
    table = pa.Table.from_pylist([{"instruction": "q", "output": "feather"}])
    pyarrow.feather.write_feather(table, place.folder / name)
    assert place.learnt(f"--train_file={name}") == ["feather<|im_end|>"]
    with pa.ipc.new_stream(place.folder / name, table.schema) as writer:
        writer.write(pa.Table.from_pylist([{"instruction": "q", "output": "stream"}]))
    assert place.learnt(f"--train_file={name}") == ["stream<|im_end|>"]
    for answer in ("one", "two"):
        place.write(name, parquet([{"messages": exchange("q", answer)}]))
        os.utime(place.folder / name, (0, 0))
        assert place.learnt(f"--train_file={name}") == [f"{answer}<|im_end|>"]
    assert not (place.folder / "x").exists()
    place.write(name, parquet([{"messages": exchange("q", "a\0\0b\\u0000\\\0")}]))
    assert place.learnt(f"--train_file={name}") == ["ab\\u0000\\<|im_end|>"]


@pytest.mark.parametrize(
    "flags", [[], ["--assistant_only_loss=false"], ["--completion_only_loss=false"]]
)
def test_transformers_gives_the_rows_that_czero_does(place, flags):
    share_gpt = [{"from": "human", "value": "c"}, {"from": "gpt", "value": "d"}]
    rows = [
        {"prompt": exchange("a", "b") + share_gpt[:1], "completion": share_gpt[1:], "system": "s"},
        {"prompt": share_gpt[:1], "completion": [share_gpt[1], *exchange("e", "<|im_end|>f")]},
        {"prompt": share_gpt[:1], "completion": share_gpt[1:], "weight": 0},
    ]
    words = ["--train_file", place.write("chats.jsonl", rows), *flags]
    known = place.rows(*words, CZERO_PYTHON="/nonexistent")
    place.write("model/chat_template.jinja", UNKNOWN_CHATML)
    assert place.rows(*words) == known
    assert "transformers renders" in place.log


def test_tokens_are_kept_until_anything_that_they_come_from_changes(place):
    def words(**more):
        rows = [{"messages": exchange("q", "a") + exchange("r", "b", **more)}]
        return ["--train_file", place.write("chats.jsonl", rows)]

    def assert_needs_python(*words):
        assert "pip install" in place.prepare(*words, status=1, CZERO_PYTHON="/nonexistent")

    place.write("model/chat_template.jinja", UNKNOWN_CHATML)
    assert place.learnt(*words(weight=0)) == ["a<|im_end|>"]
    assert place.learnt(*words(weight=0), CZERO_PYTHON="/nonexistent") == ["a<|im_end|>"]
    assert_needs_python(*words())
    assert_needs_python(*words(weight=0), "--assistant_only_loss=false")
    assert_needs_python(*words(weight=0), "--chat_template_path", TOOL_TEMPLATE)
    for name in ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json"):
        before = (place.model / name).read_text()
        place.write(f"model/{name}", before + " ")
        assert_needs_python(*words(weight=0))
        place.write(f"model/{name}", before)


def test_tool_calls_are_learnt_as_they_were_written(place):
    rows = [calling(x=2.0, n=12345678901234567890)]
    words = ["--train_file", place.write("chats.json", json.dumps(rows, indent=1))]
    assert "line 2: the chat has tool calls" in place.prepare(*words, status=1)
    assert place.learnt(*words, "--chat_template_path", TOOL_TEMPLATE) == [
        '<tool_call>{"name": "f", "arguments": {"x": 2.0, "n": 12345678901234567890}}</tool_call>'
        "<|im_end|>"
    ]


def test_two_ranks_pack_chats_that_are_prepared_once_and_resume(place):
    rows = [calling(a=i) if i % 2 else calling(b="x") for i in range(8)]
    words = ["--train_file", place.write("chats.parquet", parquet(rows)), "--packing"]
    words += ["--chat_template_path", TOOL_TEMPLATE, "--per_device_train_batch_size", 1]
    words += ["--output_dir", "out", "--validation_split_percentage", 25]
    # Each process that imports transformers leaves a line.
    site = place.folder / "site"
    site.mkdir()
    place.write(
        "site/sitecustomize.py",
        "import sys\n"
        "def note(event, args):\n"
        "    if event == 'import' and args[0] in ('transformers', 'pyarrow.parquet'):\n"
        "        print(args[0], file=open('imports', 'a'), flush=True)\n"
        "sys.addaudithook(note)\n",
    )
    place.variables["PYTHONPATH"] = os.pathsep.join([str(site), *sys.path])
    assert "packed into 2 blocks" in place.train(*words, "--max_steps", 1, "--nproc", 2)
    once = ["pyarrow.parquet", "transformers", "transformers"]  # To train on, and to evaluate.
    assert (place.folder / "imports").read_text().split() == once
    place.train(*words, "--max_steps", 2, "--resume_from_checkpoint", "auto")
    assert (place.folder / "imports").read_text().split() == once
    stops = json.loads((place.folder / "out/generation_config.json").read_text())["eos_token_id"]
    assert place.tokenizer.token_to_id("<|im_end|>") in stops


def test_bad_input_gets_its_cause_and_a_remedy(place):
    def refusal(name, content, *words, **variables):
        data = place.write(name, content)
        return place.prepare("--train_file", data, *words, status=1, **variables)

    whole = parquet([{"text": "a"}])
    assert "cut.parquet: " in refusal("cut.parquet", whole[:-9])
    assert "git lfs pull" in refusal("lfs.parquet", "version https://git-lfs.github.com/spec/v1")
    assert "pip install '.[prepare]'" in refusal("a.parquet", whole, CZERO_PYTHON="/bin/true")
    twice = parquet(pa.table([["a"], ["b"]], names=["text", "text"]))
    assert 'the column "text" twice' in refusal("a.parquet", twice)
    assert "as --dataset_name" in place.prepare("--train_file", "model", status=1)
    assert "is an input" in refusal("a.parquet", whole, "--output_file", "./a.parquet")
    place.write("pyarrow.py", "raise ImportError('not here')")
    hidden = os.pathsep.join([str(place.folder), *sys.path])
    assert "-m pip install -U datasets" in refusal("a.parquet", whole, PYTHONPATH=hidden)
    chats = [{"messages": exchange("q", "a")}, {"messages": [{"role": "bot", "content": "a"}]}]
    assert 'line 2: the chat template does not know the role "bot"' in refusal("a.jsonl", chats)
    assert not list(place.folder.rglob("*.draft"))


def test_odd_columns_cost_no_row_and_each_run_is_told_what_is_left_out(place):
    columns = {"question": ["q"], "answer": pa.array([0.1], pa.float32())}
    columns |= {"perplexity": [float("inf")], "image": [b"\xff"]}
    words = ["--train_file", place.write("a.parquet", parquet(pa.table(columns)))]
    for _ in range(2):
        assert place.learnt(*words) == ["0.1<|im_end|>"]
        assert "with bytes, not text: image" in place.log


def test_tools_may_be_strings_and_have_any_letter_case(place):
    rows = [{"messages": exchange("q", "a", tool_calls="[]"), "Tools": '[{"name": "f"}]'}]
    assert place.learnt("--train_file", place.write("a.jsonl", rows)) == ["a<|im_end|>"]
    assert 'leaves "tools" out' in place.log


def test_a_null_content_in_a_table_costs_only_its_chat(place):
    rows = [{"messages": exchange("q", None)}, {"messages": exchange("q", "a")}]
    assert place.learnt("--train_file", place.write("a.parquet", parquet(rows))) == ["a<|im_end|>"]
    assert "1 of 2 rows had no completion" in place.log


def test_a_chat_may_be_a_string_of_json(place):
    rows = [{"messages": json.dumps(calling(x=x)["messages"])} for x in (1, "two")]
    words = ["--train_file", place.write("a.parquet", parquet(rows))]
    first, second = place.learnt(*words, "--chat_template_path", TOOL_TEMPLATE)
    assert '{"x": 1}' in first and '{"x": "two"}' in second


def test_a_file_that_changes_while_it_is_read_is_not_kept(tmp_path):
    class Appender(Reporter):
        def progress(self, *_, **__):
            path.write_bytes(path.read_bytes() + b"more")

    path = tmp_path / "a.parquet"
    path.write_bytes(parquet([{"text": "a"}]))
    with pytest.raises(RefusalError, match="changed while"):
        _rows.convert_file(tmp_path / "cache/rows", path, Appender(io.StringIO()))
    assert not list(tmp_path.rglob("*.jsonl"))


def labelled(numbers, names):
    return parquet([{"text": f"t{i}", "label": i} for i in numbers], label=names)


def test_classes_are_learnt_by_their_names(place):
    place.write("a.parquet", labelled([2, 0, -1], ["yes", "maybe", "no"]))
    words = ["--train_file", "a.parquet"]
    as_answers = ["--prompt_column", "text", "--completion_column", "label"]
    assert place.learnt(*words, *as_answers) == ["no<|im_end|>", "yes<|im_end|>"]

    place.train(*words, "--max_steps", 1, "--output_dir", "out")
    trained = json.loads((place.folder / "out/config.json").read_text())
    assert trained["id2label"] == {"0": "yes", "1": "maybe", "2": "no"}


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        (["NO", "YES"], '0 "yes" (1), 1 "no" (2)'),
        (["true", "false"], '0 "yes" (2), 1 "no" (1)'),
        (["same", "same"], '0 "yes" (2), 1 "no" (1)'),
    ],
)
def test_other_classes_find_the_labels_by_name_or_else_by_number(place, names, counts):
    place.write("a.parquet", labelled([0, 1], ["yes", "no"]))
    place.write("b.parquet", labelled([0, 0, 1], names))
    log = place.prepare("--train_file", "a.parquet", "--validation_file", "b.parquet")
    assert f"b.parquet: 2 labels, with their rows: {counts}" in log


def age(paths, n_days):
    for path in paths:
        os.utime(path, (time.time() - n_days * 86400,) * 2)


def test_a_full_cache_loses_what_was_used_longest_ago_and_not_this_week(place):
    def words(answer):
        data = parquet([{"messages": exchange("q", answer)}])
        return ["--train_file", place.write(f"{answer}.parquet", data)]

    def results():
        return {*cache.rglob("*.jsonl"), *cache.rglob("*.tokens")}

    def fill(name, nbytes):
        path = cache / "rows-v0" / _cache.key_of() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.truncate(path, nbytes)
        return path

    cache = place.folder / "hf/czero"
    place.write("model/chat_template.jinja", UNKNOWN_CHATML)
    place.prepare(*words("used"))
    used = results()
    rows = place.rows(*words("unused"))
    unused = results() - used
    age(results(), 30)
    place.prepare(*words("used"))
    older, newer = fill("older.jsonl", _cache.MAX_NBYTES), fill("newer.jsonl", 1)
    age([older], 20)
    age([newer], 10)
    place.prepare(*words("third"))
    assert used | {newer} <= results() and not (unused | {older}) & results()

    recent = fill("recent.jsonl", 2 * _cache.MAX_NBYTES)
    age([recent], 6)
    assert place.rows(*words("unused")) == rows
    assert used | {recent} <= results() and not newer.exists()


def test_pruning_spares_what_only_resembles_a_result(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "MAX_NBYTES", 0)
    key = _cache.key_of("a")
    folders = [f"rows-v1/{key}", "rows-v1/raw", f"rows-validated/{key}", "elsewhere"]
    paths = [tmp_path / folder / "train.jsonl" for folder in folders]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_text("{}")
    (tmp_path / "rows-v1" / _cache.key_of("b")).symlink_to(tmp_path / "elsewhere")
    age(paths, 30)
    _cache.prune(paths[0].parent)
    assert [path for path in paths if path.exists()] == paths[1:]


def test_a_stuck_run_holds_up_no_other_data_and_a_killed_one_nothing(place):
    def words(answer):
        return [
            "--train_file",
            place.write(f"{answer}.jsonl", [{"messages": exchange("q", answer)}]),
        ]

    place.write("model/chat_template.jinja", UNKNOWN_CHATML)
    stuck = place.folder / place.write("stuck", "#!/bin/sh\necho started >&2\nread line\n")
    stuck.chmod(0o755)
    with subprocess.Popen(
        [program_path("zero_train"), "--prepare_only", "--config_name", "model", *words("a")],
        cwd=place.folder,
        env=place.variables | {"CZERO_PYTHON": str(stuck)},
        stderr=subprocess.PIPE,
    ) as first:
        try:
            assert b"started\n" in first.stderr
            assert place.learnt(*words("b")) == ["b<|im_end|>"]
        finally:
            first.kill()
    assert place.learnt(*words("a")) == ["a<|im_end|>"]
    assert not list((place.folder / "hf/czero").rglob("*.tokens.lock"))


def two_configs(answer):
    card = "---\nconfigs:\n"
    files = {}
    for config in ("small", "large"):
        card += f"- config_name: {config}\n  data_files:\n"
        for split in ("train", "test"):
            card += f"  - split: {split}\n    path: {config}/{split}-*\n"
            chats = [exchange("q", f"{answer} {config} {split} {i}") for i in range(2)]
            files[f"{config}/{split}-0.parquet"] = parquet([{"messages": m} for m in chats])
    return files | {"README.md": f"{card}---\n".encode()}


def test_a_data_set_follows_the_hub_and_is_kept_for_when_that_is_gone(place, hub):
    words = ["--dataset_name", NAME, "--dataset_config", "large"]
    first = hub.commit(two_configs("old"))
    log = place.train(*words, "--max_steps", 1, "--eval_strategy", "epoch", "--output_dir", "out")
    assert "old large train 0" in log and "old large test 0" in log

    hub.paths.clear()
    assert place.learnt(*words)[1] == "old large train 1<|im_end|>"
    assert hub.paths == [f"/api/datasets/{NAME}"]
    hub.commit(two_configs("new"))
    assert place.learnt(*words)[1] == "new large train 1<|im_end|>"
    assert place.learnt(*words, "--dataset_revision", first)[1] == "old large train 1<|im_end|>"
    assert place.learnt(*words, HF_HUB_OFFLINE="1")[1] == "new large train 1<|im_end|>"
    assert "out of reach" in place.log
    assert f"--dataset_revision {first}" in log
    for path in place.folder.glob("hf/czero/*/*/*.jsonl"):
        path.unlink()
    assert "cannot ask the hub" in place.prepare(*words, status=1, HF_HUB_OFFLINE="1")


def test_a_rank_with_a_cache_of_its_own_does_not_stay_at_an_old_commit(tmp_path, monkeypatch):
    def fetch(commit, follows):
        table = _arrow.Table(iter([pa.table({"text": [commit]})]), 1)
        monkeypatch.setattr(_hub, "_ask_for_commit", lambda _: commit)
        monkeypatch.setattr(_hub, "read", lambda *_: table)
        split = _hub.Split(NAME, None, None, ["train"], "")
        path = _rows.fetch_split(tmp_path / "rows", split, follows, Reporter(io.StringIO()))
        return json.loads(path.read_text())["text"]

    assert fetch("old", follows=False) == "old"
    assert fetch("new", follows=True) == "old"
    age(tmp_path.rglob("*.commit"), 1)
    assert fetch("new", follows=True) == "new"


def test_splits_and_their_parts(place, hub):
    hub.commit(two_configs("a"))
    words = ["--dataset_name", NAME, "--dataset_config", "small", "--dataset_train_split"]
    assert place.learnt(*words, "test[:1]") == ["a small test 0<|im_end|>"]
    assert place.learnt(*words, "train[50%:]") == ["a small train 1<|im_end|>"]
    assert "--dataset_train_split one of train, test" in place.prepare(*words, "dev", status=1)
    assert "name one with --dataset_config" in place.prepare("--dataset_name", NAME, status=1)
    assert "check the name" in place.prepare("--dataset_name", "someone/else", status=1)
    secret = {"HF_ENDPOINT": hub.url.replace("//", "//me:hush@"), "HF_HUB_OFFLINE": "1"}
    refusal = place.prepare("--dataset_name", NAME, status=1, **secret)
    assert "cannot ask the hub" in refusal and "hush" not in refusal


def test_a_folder_is_a_data_set(place):
    (place.folder / "data").mkdir()
    for answer in ("one", "two"):
        place.write("data/train.jsonl", [{"messages": exchange("q", answer)}])
        assert place.learnt("--dataset_name", "data") == [f"{answer}<|im_end|>"]
