"""A PyTorch model with a NumPy filter in the middle. It runs without an error, and its first layer never learns."""

import numpy as np
import torch


def smooth(x):
    x = x.detach().numpy()
    out = np.zeros_like(x)
    for t in range(1, x.shape[1]):
        out[:, t] = 0.7 * out[:, t - 1] + 0.3 * x[:, t]
    return torch.from_numpy(out)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(8, 16)
        self.head = torch.nn.Linear(16, 1)

    def forward(self, x):
        return self.head(smooth(torch.tanh(self.encoder(x))))


torch.manual_seed(0)
inputs = torch.randn(256, 8)
targets = inputs[:, :1] * inputs[:, 1:2]
net = Net()
optimizer = torch.optim.Adam(net.parameters(), lr=0.03)
for _ in range(200):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(net(inputs), targets)
    loss.backward()
    optimizer.step()
print(f"loss: {loss.item():.3f}")
