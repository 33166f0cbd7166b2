"""Accumulation, clipping and mixed precision."""
from _lit import Base, fit

fit(Base(), accumulate_grad_batches=2, gradient_clip_val=1.0, precision="bf16-mixed")
