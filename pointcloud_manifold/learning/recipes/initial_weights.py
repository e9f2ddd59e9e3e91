"""Initial weights that suit the data.

A resumed run draws its batches after these weights, so the draws that an architecture takes from
the generator must never change.
"""

import math
import warnings

import numpy as np
import torch
from sklearn.manifold import Isomap, smacof
from torch import Tensor, nn

from pointcloud_manifold.nn import MLPDecoder, PointNetEncoder

#: torch's initial weights shrink a signal at each ReLU layer, leaving all codes nearly equal.
_ENCODER_GAIN = 2.0
#: A point-wise unit counts as dead if none of about this many points makes it fire.
_N_TRIAL_POINTS = 4096
#: The most by which a layer of the encoder's head is amplified, if the clouds are nearly equal.
_MAX_HEAD_GAIN = 5.0
#: Codes start as a map of the data up to this dimension, given enough clouds to show its form.
_MAX_MAP_DIM, _MIN_MAP_CLOUDS = 3, 100
#: With more neighbours, the graph takes short cuts between similar shapes of different families.
_N_NEIGHBORS = 6
#: The map's standard deviation, and Adam's steps and first learning rate for fitting it.
_MAP_SPREAD, _MAP_STEPS, _MAP_RATE = 5.0, 200, 0.01


@torch.no_grad()
def initialize_weights(network: nn.Module, clouds: Tensor, generator: torch.Generator) -> None:
    """Adapt the weights of a newly built network of ours to the standardized `clouds`.

    A fully connected decoder starts as one evenly covered ellipsoid with the data's variances,
    which training deforms. From a random blob, many points would stay behind in clumps.
    """
    if isinstance(network, PointNetEncoder):
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.mul_(_ENCODER_GAIN)
        if network.activation == "silu":
            _revive(network.pointwise, clouds.flatten(0, 1))
            _initialize_head(network, clouds)
    if isinstance(network, MLPDecoder):
        _, n_points, dim = clouds.shape
        radii = math.sqrt(dim) * clouds.std(dim=(0, 1))
        network.output.weight.zero_()
        network.output.bias.copy_((_even_sphere(n_points, dim, generator) * radii).flatten())


def starts_as_map(encoder: nn.Module, n_clouds: int) -> bool:
    """Return whether the initial codes of an `encoder` of ours are a map of the clouds."""
    if not isinstance(encoder, PointNetEncoder) or encoder.activation != "silu":
        return False
    return encoder.latent_dim <= _MAX_MAP_DIM and n_clouds >= _MIN_MAP_CLOUDS


def _revive(layers: nn.Sequential, points: Tensor) -> None:
    """Negate the weights of each ReLU unit that does not fire on `points`."""
    features = points[:: math.ceil(len(points) / _N_TRIAL_POINTS)]
    for layer in layers:
        if isinstance(layer, nn.Linear):
            dead = layer(features).amax(0) <= 0
            layer.weight[dead] *= -1
            layer.bias[dead] *= -1
        features = layer(features)


def _initialize_head(encoder: PointNetEncoder, clouds: Tensor) -> None:
    """Centre the pooled channels on `clouds`, and give each later layer unit variance about zero.

    Maxima are positive and nearly equal for all clouds. Left in, that common part decides the sign
    of each unit of the head, and about half of them never fire.
    """
    pooled = torch.cat([encoder.pool(part) for part in clouds.split(64)])
    encoder.channels.bias.sub_(pooled.mean(0))
    features = pooled = pooled - pooled.mean(0)
    for layer in encoder.head:
        if isinstance(layer, nn.Linear):
            variances, means = torch.var_mean(layer(features), dim=0, correction=0)
            gain = variances.mean().rsqrt().clamp(max=_MAX_HEAD_GAIN)
            layer.weight.mul_(gain)
            layer.bias.sub_(means).mul_(gain)
        features = layer(features)
    distinct = pooled.unique(dim=0)
    if starts_as_map(encoder, len(distinct)):
        _regress(encoder.head, distinct, _neighbor_map(distinct, encoder.latent_dim))


def _neighbor_map(features: Tensor, dim: int) -> Tensor:
    """Return points in `dim` dimensions whose distances are those along the neighbour graph.

    In so few dimensions, training cannot move one family of shapes past another. Random codes leave
    them crossed or in pieces, and this map does not. Isomap alone is a projection, which may lay
    one family over another, so stress majorization refines it.
    """
    isomap = Isomap(n_neighbors=_N_NEIGHBORS, n_components=dim, eigen_solver="dense")
    with warnings.catch_warnings(action="ignore"):  # It warns when it joins the graph's components.
        start = np.asarray(isomap.fit_transform(features.double().numpy()))
    points = smacof(isomap.dist_matrix_, n_components=dim, init=start, n_init=1, max_iter=40)[0]
    points = points - points.mean(0)
    return torch.from_numpy(_MAP_SPREAD * points / points.std()).to(features)


@torch.enable_grad()
def _regress(network: nn.Module, inputs: Tensor, targets: Tensor) -> None:
    """Train `network` to map `inputs` to `targets`, by least squares."""
    adam = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(_MAP_STEPS):
        adam.param_groups[0]["lr"] = _MAP_RATE * (1 - step / _MAP_STEPS)
        nn.functional.mse_loss(network(inputs), targets).backward()
        adam.step()
        adam.zero_grad()


def _even_sphere(n_points: int, dim: int, generator: torch.Generator) -> Tensor:
    """Return points of the unit sphere: evenly spaced in 2 or 3 dimensions, else random."""
    if dim > 3:
        directions = torch.randn(n_points, dim, dtype=torch.float64, generator=generator)
        return nn.functional.normalize(directions, dim=1)
    shares = (np.arange(n_points) + 0.5) / n_points
    heights = 2 * shares - 1
    if dim == 1:  # This sphere has only two points, so fill the interval, with the same variance.
        columns = [math.sqrt(3) * heights]
    elif dim == 2:
        columns = [np.cos(2 * np.pi * shares), np.sin(2 * np.pi * shares)]
    else:  # The Fibonacci spiral.
        angles, radii = np.pi * (3 - math.sqrt(5)) * np.arange(n_points), np.sqrt(1 - heights**2)
        columns = [radii * np.cos(angles), radii * np.sin(angles), heights]
    return torch.from_numpy(np.column_stack(columns))
