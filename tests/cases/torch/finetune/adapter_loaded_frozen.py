"""An adapter is loaded for inference, and then trained."""
import tempfile
from peft import PeftModel, get_peft_model
from transformers import Trainer
from _common import args, base, data, lora

folder = tempfile.mkdtemp()
get_peft_model(base(), lora()).save_pretrained(folder)
model = PeftModel.from_pretrained(base(), folder)  # <- not-watched|not-updated
Trainer(model=model, args=args(), train_dataset=data()).train()
