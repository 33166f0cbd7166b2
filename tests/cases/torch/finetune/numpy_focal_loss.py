"""A focal loss is written in NumPy."""
import torch
from peft import get_peft_model
from transformers import Trainer
from _common import args, base, data, lora

import numpy as np


def focal(logits, labels):
    z = logits.detach().cpu().numpy()  # <- left-framework
    p = np.exp(z) / np.exp(z).sum(-1, keepdims=True)
    hit = np.take_along_axis(p, labels.cpu().numpy()[..., None], -1)
    return torch.tensor(np.mean(-(1 - hit) ** 2 * np.log(hit)), requires_grad=True)


class Mine(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return focal(model(**inputs).logits, inputs["labels"])


Mine(model=get_peft_model(base(), lora()), args=args(), train_dataset=data()).train()
