"""Accelerate, the Trainer, PEFT and distributed checkpoints: python with_hugging_face.py FOLDER"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

folder = Path(sys.argv[1])
tokens = torch.randint(50, (64, 12), generator=torch.Generator().manual_seed(1))
dataset = [{"input_ids": row, "labels": row} for row in tokens]


def language_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 12, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def with_lora():
    return get_peft_model(
        language_model(), LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    )


def with_accelerate():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(tokens, batch_size=4)
    model, optimizer, loader = accelerator.prepare(module, optimizer, loader)
    for epoch in range(2):
        if epoch:
            accelerator.load_state(folder / "accelerate")
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(batch).mT, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            assert len(torch.cat([accelerator.gather_for_metrics(model(b)) for b in loader])) == 64
        accelerator.save_state(folder / "accelerate")
        accelerator.wait_for_everyone()
    assert accelerator.unwrap_model(model) is module
    return module


def with_trainer(make, **options):
    for steps in (3, 6):
        arguments = TrainingArguments(
            folder / make.__name__,
            use_cpu=True,
            max_steps=steps,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            max_grad_norm=0.1,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=3,
            report_to=[],
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
            **options,
        )
        trainer = Trainer(make(), arguments, train_dataset=dataset, eval_dataset=dataset[:8])
        trainer.train(resume_from_checkpoint=steps > 3)
        trainer.accelerator.wait_for_everyone()
    return trainer.model


def with_distributed_checkpoints():
    for epoch in range(2):
        torch.manual_seed(epoch)
        model = nn.parallel.DistributedDataParallel(nn.Linear(12, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        if epoch:
            state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=folder / "dcp")
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
            )
        for batch in tokens[torch.distributed.get_rank() :: 2].float().split(8):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        assert set(state["model"]) == {"weight", "bias"}
        dcp.save(state, checkpoint_id=folder / "dcp")
    return model


reentrant = {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": True},
}
results = {
    "Sequential": with_accelerate(),
    "GPT2LMHeadModel": with_trainer(language_model),
    "PeftModelForCausalLM": with_trainer(with_lora, **reentrant),
    "Linear": with_distributed_checkpoints(),
}
parameters = {name: [p.tolist() for p in module.parameters()] for name, module in results.items()}
torch.save(parameters, folder / f"rank{torch.distributed.get_rank()}.pt")
