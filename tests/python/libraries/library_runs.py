"""Small jobs, written as each library's users write them. Nothing here names czero's engine.

A stage of None gives the same job without DeepSpeed, on DistributedDataParallel.
"""

import gc
import json
import os
import random
from pathlib import Path

import accelerate
import datasets
import peft
import safetensors.torch
import sentence_transformers as st
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.commands import launch
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils.launch import prepare_deepspeed_cmd_env
from sentence_transformers.sentence_transformer import losses, modules
from trainers import ARGUMENTS as TRAINER_ARGUMENTS
from trainers import MICRO_BATCH_ROWS, InOrder, make_rows, pad, recorded_job
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOTrainer, GRPOTrainer, SFTTrainer

import czero.hf
from training import VOCABULARY, build

CLIPPING = 0.01
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "max_grad_norm": CLIPPING,
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_steps": 2,
    "bf16": False,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "report_to": [],
}
N_ROWS = 20  # An epoch of two whole steps and a half one.


def auto_config(stage):
    sizes = ["reduce_bucket_size"]
    if stage == 3:
        sizes += ["stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"]
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    counts = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {
        "zero_optimization": zero | dict.fromkeys(sizes, "auto"),
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "gradient_clipping": "auto",
        **dict.fromkeys(counts, "auto"),
    }


def start_afresh():
    """As a new process would. The libraries keep their state in globals."""
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    gc.freeze()  # Or else most of a run goes to the Trainer's gc.collect().
    transformers.set_seed(0)


def make_tokenizer():
    words = ["<s>", "<pad>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<s>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", pad_token="<pad>", eos_token="</s>"
    )


def save_models(folder):
    if dist.get_rank() == 0:
        for kind in ("llama", "encoder"):
            build(kind).save_pretrained(folder / kind)
            make_tokenizer().save_pretrained(folder / kind)


def texts(*columns):
    generator = random.Random(0)

    def text():
        length = generator.randint(2, 6)
        return "".join(f" w{generator.randrange(3, VOCABULARY)}" for _ in range(length))

    return datasets.Dataset.from_dict({c: [text() for _ in range(N_ROWS)] for c in columns})


def as_given(kind):
    return kind


def with_mixin(kind):
    is_trainer = issubclass(kind, transformers.Trainer)
    mixin = czero.hf.TrainerMixin if is_trainer else czero.hf.TrainingArgumentsMixin
    name = f"Mixed{kind.__name__}"  # The Trainer pickles its arguments, so it must be a global.
    return globals().setdefault(name, type(name, (mixin, kind), {"__module__": __name__}))


def trainer(models, options, mix):
    arguments = mix(transformers.TrainingArguments)(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
    data = {"train_dataset": make_rows(N_ROWS), "eval_dataset": make_rows(4, 1)}
    return mix(transformers.Trainer)(model, arguments, data_collator=pad, **data)


def sft(models, options, mix, **parts):
    arguments = mix(trl.SFTConfig)(**options)
    rows = texts("text")
    return mix(SFTTrainer)(str(models / "llama"), args=arguments, train_dataset=rows, **parts)


def sft_with_new_tokens(models, options, mix, **parts):
    arguments = mix(trl.SFTConfig)(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
    torch.manual_seed(0)
    model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    return mix(SFTTrainer)(model, args=arguments, train_dataset=texts("text"), **parts)


def dpo(models, options, mix, **parts):
    arguments = mix(trl.DPOConfig)(**options)
    rows = texts("prompt", "chosen", "rejected")
    return mix(DPOTrainer)(str(models / "llama"), args=arguments, train_dataset=rows, **parts)


def count_ones(completions, **_):
    return [float(completion.count("1")) for completion in completions]


def grpo(models, options, mix, **parts):
    arguments = mix(trl.GRPOConfig)(num_generations=4, max_completion_length=6, beta=0.1, **options)
    model, rows = str(models / "llama"), texts("prompt")
    return mix(GRPOTrainer)(model, count_ones, args=arguments, train_dataset=rows, **parts)


def rloo(models, options, mix):
    arguments = mix(trl.RLOOConfig)(num_generations=4, max_completion_length=6, **options)
    return mix(trl.RLOOTrainer)(str(models / "llama"), count_ones, arguments, texts("prompt"))


def kto(models, options, mix):
    rows = texts("prompt", "completion").add_column("label", [i % 2 == 0 for i in range(N_ROWS)])
    arguments = mix(trl.KTOConfig)(**options)
    return mix(trl.KTOTrainer)(str(models / "llama"), None, arguments, train_dataset=rows)


def reward(models, options, mix):
    arguments, rows = mix(trl.RewardConfig)(**options), texts("chosen", "rejected")
    return mix(trl.RewardTrainer)(str(models / "llama"), arguments, train_dataset=rows)


def sentences(models, options, mix):
    kind = mix(st.SentenceTransformerTrainingArguments)
    arguments = kind(ddp_find_unused_parameters=True, **options)
    encoder = modules.Transformer(str(models / "encoder"))
    model = st.SentenceTransformer(modules=[encoder, modules.Pooling(16)], device="cpu")
    loss = losses.MultipleNegativesRankingLoss(model)
    return mix(st.SentenceTransformerTrainer)(model, arguments, texts("query", "answer"), loss=loss)


def recorded(_models, options, _mix):
    model, parts, changes = recorded_job()
    own = {name: options[name] for name in ("output_dir", "deepspeed")}
    rows = {"per_device_train_batch_size": MICRO_BATCH_ROWS // 2}
    arguments = transformers.TrainingArguments(**TRAINER_ARGUMENTS | own | rows | changes)
    return type("InOrder", (InOrder, transformers.Trainer), {})(model, arguments, **parts)


def read_model(folder):
    dist.barrier()
    (file,) = Path(folder).glob("*.safetensors")
    return {name: value.tolist() for name, value in safetensors.torch.load_file(file).items()}


def train(job, stage, models, out, *, lora=False, mixin=False, config=(), resume=None, **changes):
    """Returns what the run logged, and the weights that it saved."""
    options = {**ARGUMENTS, "output_dir": str(out), **changes}
    if stage is None:
        options["use_cpu"] = True
    else:
        options["deepspeed"] = auto_config(stage) | dict(config)
    parts = {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")} if lora else {}
    run = globals()[job](models, options, with_mixin if mixin else as_given, **parts)
    run.train(resume_from_checkpoint=resume and str(resume))
    assert run.is_deepspeed_enabled == (stage is not None and not mixin)
    assert (run.model._compiled_call_impl is not None) == run.args.torch_compile
    run.save_model(str(out / "model"))
    history = run.state.log_history
    keys = ("loss", "grad_norm", "eval_loss")
    logs = {key: [entry[key] for entry in history if key in entry] for key in keys}
    return logs | read_model(out / "model")


def launch_with(deepspeed_options, file):
    """Sets the environment that `accelerate launch` gives its ranks for such a file."""
    settings = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "DEEPSPEED"}
    settings |= {"num_processes": 2, "num_machines": 1, "mixed_precision": "no"}
    file.write_text(json.dumps(settings | {"deepspeed_config": deepspeed_options}))  # Also YAML.
    flags = launch.launch_command_parser().parse_args(["--config_file", str(file), "train.py"])
    flags, defaults, _ = launch._validate_launch_command(flags)
    flags.deepspeed_fields_from_accelerate_config = ",".join(defaults.deepspeed_config)
    _, environment = prepare_deepspeed_cmd_env(flags)
    os.environ.update({k: v for k, v in environment.items() if k.startswith("ACCELERATE_")})


def loop(stage, models, out, resume=None, **deepspeed_options):
    """Two epochs of accelerate's usual loop, with a save between them."""
    out.mkdir(exist_ok=True)
    if stage is not None:
        deepspeed_options |= {"zero_stage": stage, "zero3_save_16bit_model": True}
        deepspeed_options |= {"gradient_accumulation_steps": 2, "gradient_clipping": CLIPPING}
        launch_with(deepspeed_options, out / f"rank{dist.get_rank()}.yaml")
    accelerator = accelerate.Accelerator(cpu=stage is None, gradient_accumulation_steps=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 14)
    loader = torch.utils.data.DataLoader(make_rows(N_ROWS), batch_size=2, collate_fn=pad)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    assert isinstance(model, czero.Engine) == (stage is not None)
    if resume:
        accelerator.load_state(str(resume))
    norms = []
    for epoch in range(1 if resume else 0, 2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), CLIPPING)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(str(out / f"epoch{epoch}"))
    accelerator.save_model(model, str(out / "model"))
    return {"grad_norm": norms[-3:]} | read_model(out / "model")


def reuse_after_freeing(models, out):
    """A model outlives free_memory(), and can be prepared again."""
    launch_with({"zero_stage": 3}, out / f"rank{dist.get_rank()}.yaml")
    accelerator = accelerate.Accelerator()
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
    loader = torch.utils.data.DataLoader(make_rows(4), batch_size=2, collate_fn=pad)
    batch, losses_seen = pad(make_rows(2)), []
    for _ in range(2):
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = accelerator.prepare(model, optimizer, loader)
        loss = engine(**batch).loss
        accelerator.backward(loss)
        accelerator.free_memory()
        with torch.no_grad():
            losses_seen += [loss.item(), model(**batch).loss.item()]
    return losses_seen
