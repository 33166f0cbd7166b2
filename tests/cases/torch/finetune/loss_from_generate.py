"""The loss is built from the logits of generate()."""
import torch
from peft import get_peft_model
from transformers import Trainer
from _common import args, base, data, lora


class Mine(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        out = model.generate(inputs["input_ids"][:, :4], max_new_tokens=2, min_new_tokens=2, output_logits=True, return_dict_in_generate=True, pad_token_id=0)  # <- outside-tape
        logits = torch.stack(out.logits, 1)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), inputs["labels"][:, 4:6].flatten())


Mine(model=get_peft_model(base(), lora()), args=args(), train_dataset=data()).train()
