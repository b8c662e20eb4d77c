"""Programs on molecules, graphs, differential equations and statistics, each for one example."""

import math
import random

import torch
from against_loop import Mode, Program
from field_parts import draw_sizes, mlp
from torch import nn


def potential():
    """Build a network, and the function that gives with it the energy of a set of atoms."""
    net = mlp(8, 32, 32, 1, activation=nn.SiLU)
    net.centres = nn.Buffer(torch.linspace(0, 3, 8))

    def energy(places):
        gaps = ((places[:, None] - places[None]).square().sum(-1) + 1e-6).sqrt()
        features = (-((gaps[..., None] - net.centres) ** 2)).exp().sum(1)
        return net(features).sum() + 0.5 * places.square().sum()

    return net, energy


def draw_atoms(count):
    return [[torch.randn(n, 3) for n in draw_sizes(4, 16, count)]]


def fire() -> Program:
    """Relax a molecule with the FIRE optimiser, which branches on values at every step."""
    net, energy = potential()

    def run(places):
        velocity, dt, mix = torch.zeros_like(places), 0.2, 0.1
        for _ in range(25):
            places = places.detach().requires_grad_()
            force = -torch.autograd.grad(energy(places), places)[0]
            if force.norm(dim=1).max() < 0.15:
                break
            if (force * velocity).sum() > 0:
                velocity = (1 - mix) * velocity + mix * force / force.norm() * velocity.norm()
                dt, mix = min(dt * 1.1, 0.5), mix * 0.99
            else:
                velocity, dt, mix = torch.zeros_like(velocity), dt * 0.8, 0.1
            velocity = velocity + dt * force
            places = places.detach() + dt * velocity
        return places.detach()

    return Program(run, draw_atoms, net, Mode.DIFFERENTIATES)


def lbfgs() -> Program:
    """Relax each molecule with a `torch.optim.LBFGS` of its own."""
    net, energy = potential()
    net.requires_grad_(False)

    def run(places):
        places = places.clone().requires_grad_()
        optimizer = torch.optim.LBFGS([places], max_iter=6, lr=0.5)

        def closure():
            optimizer.zero_grad()
            total = energy(places)
            total.backward()
            return total

        optimizer.step(closure)
        return places.detach()

    return Program(run, draw_atoms, net, Mode.DIFFERENTIATES)


class Forces(nn.Module):
    """This potential has a cut-off neighbour list and a network for each element."""

    def __init__(self, elements=4, shells=24, reach=4.0):
        super().__init__()
        self.elements, self.reach = elements, reach
        self.register_buffer("shells", torch.linspace(0.8, reach, shells))
        self.experts = nn.ModuleList(
            nn.Sequential(
                nn.Linear(elements * shells, 128),
                nn.SiLU(),
                nn.Linear(128, 96),
                nn.SiLU(),
                nn.Linear(96, 1),
            )
            for _ in range(elements)
        )

    def describe(self, kinds, places):
        atoms = len(kinds)
        left, right = torch.triu_indices(atoms, atoms, 1)
        near = ((places[left] - places[right]).detach().norm(dim=1) < self.reach).nonzero()[:, 0]
        left, right = left[near], right[near]
        gaps = (places[left] - places[right]).norm(dim=1, keepdim=True)
        fade = 0.5 + 0.5 * torch.cos(gaps * (math.pi / self.reach))
        bumps = torch.exp(-12 * (gaps - self.shells) ** 2) * fade
        bins = bumps.new_zeros(atoms * self.elements, len(self.shells))
        bins.index_add_(0, left * self.elements + kinds[right], bumps)
        bins.index_add_(0, right * self.elements + kinds[left], bumps)
        return bins.view(atoms, -1)

    def forward(self, kinds, places):
        places = places.clone().requires_grad_()
        features = self.describe(kinds, places)
        energies = features.new_zeros(len(kinds))
        for kind, expert in enumerate(self.experts):
            chosen = kinds == kind
            rows = chosen.nonzero()[:, 0]
            if len(rows):
                energies.masked_scatter_(chosen, expert(features[rows])[:, 0])
        return torch.autograd.grad(energies.sum(), places)[0].square().sum()

    def draw(self, count):
        grid = 1.4 * torch.cartesian_prod(*[torch.arange(3.0)] * 3)
        sizes = [random.randint(8, 24) for _ in range(count)]
        kinds = [torch.tensor(random.choices(range(4), [5, 3, 1, 1], k=n)) for n in sizes]
        return kinds, [grid[:n] + 0.15 * torch.randn(n, 3) for n in sizes]


def forces() -> Program:
    """Find the forces on atoms by differentiating their energy."""
    module = Forces()
    return Program(module, module.draw, module, Mode.DIFFERENTIATES)


def own_ode() -> Program:
    """Train through a hand-written adaptive solver that keeps its step size in Python."""
    net = mlp(4, 64, 4)

    def attempt(state, step):
        before = net(state)
        after = net(state + step * before)
        return state + step * (before + after) / 2, (step * (before - after)).abs().max().detach()

    def run(state, end):
        now, step = 0.0, 0.1
        while now < end:
            step = min(step, end - now)
            proposal, error = attempt(state, step)
            error = error.item()
            if error < 0.01:
                now, state = now + step, proposal
            step *= min(2.0, 0.9 * (0.01 / (error + 1e-12)) ** 0.5)
        return state

    def draw(count):
        states = [torch.randn(4) for _ in range(count)]
        return [states, [random.uniform(1, 6) for _ in range(count)]]

    return Program(run, draw, net, Mode.TRAINS)


def pyg() -> Program:
    """Train stock layers of PyTorch Geometric on one graph at a time."""
    from torch_geometric.nn import GCNConv, InstanceNorm, global_mean_pool

    first, norm, second = net = nn.ModuleList([GCNConv(8, 32), InstanceNorm(32), GCNConv(32, 8)])

    def run(nodes, edges):
        return global_mean_pool(second(norm(first(nodes, edges)).relu(), edges), None)[0]

    def draw(count):
        sizes = draw_sizes(5, 30, count)
        return [[torch.randn(n, 8) for n in sizes], [torch.randint(n, (2, 3 * n)) for n in sizes]]

    return Program(run, draw, net, Mode.TRAINS)


def sinkhorn() -> Program:
    """Train through optimal transport between two point clouds, iterated until it converges."""
    net = nn.Linear(3, 3)

    def sweep(cost, v):
        u = -torch.logsumexp(v - cost, 1)
        new = -torch.logsumexp(u[:, None] - cost, 0) + torch.tensor(len(cost) / cost.shape[1]).log()
        return u, new, (new - v).abs().max()

    def run(source, target):
        cost, v = torch.cdist(net(source), target) ** 2, torch.zeros(len(target))
        for _ in range(30):
            u, v, moved = sweep(cost, v)
            if moved < 0.01:
                break
        return ((u[:, None] + v - cost).exp() * cost).sum()

    def draw(count):
        return [[torch.randn(n, 3) for n in draw_sizes(5, 24, count)] for _ in range(2)]

    return Program(run, draw, net, Mode.TRAINS)


def gp() -> Program:
    """Train a Gaussian process's kernel on the marginal likelihood of each data set."""
    net = mlp(3, 16, 2)

    def run(points, values):
        features = net(points)
        kernel = (-(features[:, None] - features).square().sum(-1)).exp()
        factor = torch.linalg.cholesky(kernel + 0.1 * torch.eye(len(points)))
        fit = 0.5 * (values[None] @ torch.cholesky_solve(values[:, None], factor)).squeeze()
        return fit + factor.diagonal().log().sum()

    def draw(count):
        sizes = draw_sizes(5, 40, count)
        return [[torch.randn(n, 3) for n in sizes], [torch.randn(n) for n in sizes]]

    return Program(run, draw, net, Mode.TRAINS)
