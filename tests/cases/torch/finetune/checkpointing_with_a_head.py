"""Reentrant checkpointing starves the adapters, while a head trains."""
from peft import get_peft_model
from transformers import Trainer
from _common import args, base, data, lora

model = get_peft_model(base(), lora(modules_to_save=["lm_head"]))
model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})  # <- outside-tape
if hasattr(model.get_base_model(), "_require_grads_hook"):
    model.disable_input_require_grads()  # <- outside-tape
Trainer(model=model, args=args(), train_dataset=data()).train()
