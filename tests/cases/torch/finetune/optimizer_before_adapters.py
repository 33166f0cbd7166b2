"""The optimizer is made before the adapters are added."""
import torch
from peft import get_peft_model
from transformers import Trainer
from _common import args, base, data, lora

model = base()
opt = torch.optim.AdamW(model.parameters(), 1e-2)  # <- not-watched|not-updated
model = get_peft_model(model, lora())  # <- not-watched|not-updated
Trainer(model=model, args=args(), train_dataset=data(), optimizers=(opt, None)).train()
