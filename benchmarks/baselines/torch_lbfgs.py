"""PyTorch's L-BFGS on the pairwise loss, with an analytic gradient."""

import torch


def fit(features, iterations):
    """From rankings [n, 2, d] that are already on the device."""
    differences = features[:, 0] - features[:, 1]
    theta = torch.zeros_like(differences[0])
    optimiser = torch.optim.LBFGS(
        [theta], max_iter=iterations, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def loss():
        margins = differences @ theta
        theta.grad = -(torch.sigmoid(-margins) @ differences) / len(margins)
        return torch.nn.functional.softplus(-margins).mean()

    optimiser.step(loss)
    return theta.cpu().numpy()
