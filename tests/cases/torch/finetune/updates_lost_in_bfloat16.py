"""The updates are too small for bfloat16 weights."""
import torch
from transformers import Trainer
from _common import args, base, data

model = base().to(torch.bfloat16)  # <- not-updated
before = [p.detach().clone() for p in model.parameters()]
Trainer(model=model, args=args(learning_rate=1e-6), train_dataset=data()).train()  # <- not-updated
print("share of weights that moved", sum((a != b).sum().item() for a, b in zip(before, model.parameters())) / sum(p.numel() for p in before))
