"""The networks and the loss as their papers state them, with none of the library's short cuts.

`Textbook(network)` computes the function of one of the library's networks from the same weights:
with a tensor for all edges, with every product differentiated, and with torch's own batch
normalization. The tests compare its values and gradients, and the benchmarks its time.
"""

import torch
from torch.nn import functional

from pointcloud_manifold import nn


def dense_chamfer(a, b):
    """One value for each pair of clouds, from the matrix of all squared distances."""
    squared = a.square().sum(-1)[:, :, None] + b.square().sum(-1)[:, None] - 2 * a @ b.mT
    return squared.min(dim=2).values.mean(dim=1) + squared.min(dim=1).values.mean(dim=1)


def knn(x, k):
    with torch.no_grad():
        norms = x.square().sum(-1)
        squared = norms[:, :, None] + norms[:, None] - 2 * x @ x.mT
        return squared.topk(min(k, x.shape[1]), largest=False).indices


def neighbors(x, graph):
    rows = graph + x.shape[1] * torch.arange(len(x), device=x.device)[:, None, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(*graph.shape, -1)


def normalized(norm, x):
    return x if norm is None else norm(x.flatten(0, -2)).view(x.shape)


def edge_conv(layer, x):
    ends = neighbors(x, knn(x, layer.k))
    centres = x.unsqueeze(2).expand_as(ends)
    edges = normalized(layer.norm, layer.linear(torch.cat([ends - centres, centres], dim=-1)))
    return functional.leaky_relu(edges, 0.2).max(dim=2).values


def dgcnn_encoder(network, x):
    parts = []
    for layer in network.edges:
        x = edge_conv(layer, x)
        parts.append(x)
    channels = normalized(network.norm, network.channels(torch.cat(parts, dim=-1)))
    return network.head[1:](functional.leaky_relu(channels, 0.2).max(dim=1).values)


def pointnet_encoder(network, x):
    pooled = network.channels(network.pointwise(x)).max(dim=1).values
    return network.head(pooled.relu() if network.activation == "relu" else pooled)


def foldingnet_encoder(network, x):
    graph = knn(x, network.k)
    near = neighbors(x, graph)
    near = near - near.mean(dim=2, keepdim=True)
    x = torch.cat([x, (near.mT @ near / graph.shape[2]).flatten(2)], dim=-1)
    for layer in network.pointwise:
        x = layer(x).relu()
    for layer in network.graph:
        x = layer(neighbors(x, graph).max(dim=2).values.relu())
    return network.head(x.max(dim=1).values)


def mlp_decoder(network, z):
    flat = functional.linear(network.hidden(z), network.output.weight, network.output.bias)
    flat = flat if network.skip is None else flat + z @ network.skip.T
    return flat.unflatten(1, (network.n_points, -1))


def foldingnet_decoder(network, z):
    points = network.grid.expand(len(z), -1, -1)
    codes = z.unsqueeze(1).expand(-1, network.n_points, -1)
    for fold in network.folds:
        weight = torch.cat([fold.of_code.weight, fold.of_point.weight], dim=1)
        first = functional.linear(torch.cat([codes, points], dim=-1), weight, fold.of_code.bias)
        points = fold.output(fold.hidden(first.relu().flatten(0, 1))).unflatten(0, first.shape[:2])
    return points


def squash(s):
    squared = s.square().sum(dim=-1, keepdim=True)
    return squared / (1 + squared) * s / squared.sqrt()


def pointcaps_encoder(network, x):
    for index, (layer, norm) in enumerate(zip(network.pointwise, network.norms, strict=True)):
        x = normalized(norm, layer(x.relu() if index else x))
    primary = squash(x.max(dim=1).values.unflatten(1, network.votes.shape[:2]))
    votes = torch.einsum("bip,ipz->biz", primary, network.votes)
    votes = votes.unflatten(2, (network.n_capsules, network.capsule_dim))
    logits = torch.zeros_like(votes[..., :1])
    for _ in range(3):
        capsules = squash((logits.softmax(dim=2) * votes).sum(dim=1, keepdim=True))
        logits = logits + (capsules * votes).sum(dim=-1, keepdim=True).detach()
    return capsules.flatten(1)


def pointcaps_decoder(network, z):
    """The small networks as one grouped convolution, where the original has a loop."""
    count = len(network.grid)
    capsules = z.view(len(z), 1, network.n_capsules, -1).mT.expand(-1, count, -1, -1)
    x = torch.cat([network.grid.expand(len(z), -1, -1, -1), capsules], dim=2).flatten(1, 2)
    for weight, norm in zip(network.weights, [*network.norms, None], strict=True):
        x = functional.conv1d(x, weight.flatten(0, 1).unsqueeze(2), groups=count)
        x = x if norm is None else norm(x).relu()
    points = x.unflatten(1, (count, -1)) + network.bias
    return points.mT.flatten(1, 2)[:, : network.n_points]


FORMS = {
    nn.EdgeConv: edge_conv,
    nn.DGCNNEncoder: dgcnn_encoder,
    nn.PointNetEncoder: pointnet_encoder,
    nn.FoldingNetEncoder: foldingnet_encoder,
    nn.FoldingNetDecoder: foldingnet_decoder,
    nn.PointCapsEncoder: pointcaps_encoder,
    nn.PointCapsDecoder: pointcaps_decoder,
    nn.MLPDecoder: mlp_decoder,
}


class Textbook(torch.nn.Module):
    """A network's textbook form, for input with one batch axis. The two share their weights."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return FORMS[type(self.network)](self.network, x)
