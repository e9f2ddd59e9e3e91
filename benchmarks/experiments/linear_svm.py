"""The SVM of ``pcm.learning.svm_transfer``, solved by preconditioned L-BFGS on any device.

The experiments fit hundreds of SVMs to ten thousand codes, for which liblinear would take longer
than all the training. ``modelnet.py table1`` prints the library's own score beside this one.
"""

import torch

#: About this share of the codes lies within the margin of a class. It tunes the preconditioner.
ACTIVE_SHARE = 0.04


def predictions(train, labels, test, costs, n_iterations=100):
    """Return the classes of the `test` codes for each of the rising `costs`."""
    train, test = (torch.nn.functional.pad(x, (0, 1), value=1.0) for x in (train, test))
    values, axes = (x.to(train) for x in torch.linalg.eigh(train.double().T @ train.double()))
    train, test = train @ axes, test @ axes
    signs = 2 * torch.nn.functional.one_hot(labels).to(train) - 1
    weights, found = train.new_zeros((train.shape[1], signs.shape[1])), []
    for cost in costs:
        scales = (1 + 2 * cost * ACTIVE_SHARE * values.clamp(min=0)).rsqrt()[:, None]
        weights = _minimize(train, signs, cost, weights, scales, n_iterations)
        found.append((test @ weights).argmax(1))
    return found


def _minimize(codes, signs, cost, start, scales, n_iterations):
    unknowns = (start / scales).requires_grad_()
    solver = torch.optim.LBFGS(
        [unknowns], max_iter=n_iterations, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss():
        solver.zero_grad()
        weights = unknowns * scales
        slack = (1 - signs * (codes @ weights)).relu()
        value = weights.square().sum() / 2 + cost * slack.square().sum()
        value.backward()
        return value

    solver.step(loss)
    return (unknowns * scales).detach()
