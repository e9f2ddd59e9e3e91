"""The ways in which users hold the same small whole numbers."""

import numpy as np
import torch

ARRAY_KINDS = {
    "list": np.ndarray.tolist,
    "unsigned": lambda x: x.astype(np.uint8),
    "half": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">f8"),
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "backwards": lambda x: x[::-1].copy()[::-1],
    "by columns": np.asfortranarray,
    "bfloat16": lambda x: torch.tensor(x).bfloat16(),
    "strided tensor": lambda x: torch.tensor(x).repeat_interleave(2, -1)[..., ::2],
    "with gradient": lambda x: torch.tensor(x, requires_grad=True),
}
