"""Checkpointing, accumulation, warm-up and mixed precision."""
from peft import get_peft_model
from transformers import Trainer
from _common import args, base, data, lora

model = get_peft_model(base(), lora())
Trainer(model=model, args=args(gradient_checkpointing=True, gradient_accumulation_steps=4, warmup_steps=5, bf16=True), train_dataset=data()).train()
