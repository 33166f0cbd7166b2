"""The loss counts wrong tokens."""
from peft import get_peft_model
from transformers import Trainer
from _common import args, base, data, lora


class Mine(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(**inputs).logits
        picked = logits.argmax(-1)  # <- discrete-op
        return (picked != inputs["labels"]).float().mean()  # <- discrete-op


Mine(model=get_peft_model(base(), lora()), args=args(), train_dataset=data()).train()
