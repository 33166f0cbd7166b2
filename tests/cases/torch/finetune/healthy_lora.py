"""Plain LoRA."""
from peft import get_peft_model
from transformers import Trainer
from _common import args, base, data, lora

model = get_peft_model(base(), lora())
Trainer(model=model, args=args(), train_dataset=data()).train()
