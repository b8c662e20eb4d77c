"""The device of the host, on which examples' Python runs."""

import torch

HOST = torch.device("cpu")
