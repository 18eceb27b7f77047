"""Trainer, with the first FSDP where there are several ranks. It saves the weights in the folder that it is given."""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

folder, ranks = sys.argv[1], int(os.environ.get("WORLD_SIZE", 1))
set_seed(0)
sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes))
whole = model.num_parameters()
rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 6))]
options = {"per_device_train_batch_size": 8 // ranks, "max_steps": 3, "learning_rate": 0.01, "adam_epsilon": 1e-3}
if ranks > 1:
    options |= {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 1}}
trainer = Trainer(model, TrainingArguments(folder, report_to=[], save_strategy="no", **options), train_dataset=rows)
trainer.train()
assert sum(weight.numel() for weight in trainer.model_wrapped.parameters()) == whole // ranks
trainer.save_model()
