"""Manual optimisation steps with a closure that does nothing."""
import torch
from _lit import Base, fit


class Net(Base):
    automatic_optimization = False

    def training_step(self, batch, i):
        self.optimizers().zero_grad()
        self.manual_backward(torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))
        self.optimizers().step()


fit(Net())
