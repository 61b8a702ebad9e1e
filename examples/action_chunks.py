"""Behaviour cloning in PyTorch, from one picture to the next eight actions.

A dot must reach a target. The policy looks once, and then plays its whole chunk blind, as in ACT
(Zhao et al. 2023, arXiv:2304.13705). Each batch decodes one frame a row, and none for the chunk.
"""

import argparse
from collections.abc import Iterator

import torch

import stitcher

SIZE, SPEED, NEAR = 24, 0.06, 0.1  # Pixels; then lengths, in an arena from 0 to 1.
LANES, STEPS, CHUNK, LOOKS, BATCH = 256, 100, 8, 3, 128


def render(dot: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """`uint8[N, 2, SIZE, SIZE]`, with a channel for each."""
    gap = torch.linspace(0, 1, SIZE) - torch.stack([dot, target], 1)[..., None]
    blob = (1 - 6 * gap.abs()).clamp(min=0)
    return (255 * blob[:, :, 0, :, None] * blob[:, :, 1, None, :]).to(torch.uint8)


def is_near(dot: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (target - dot).norm(dim=-1) < NEAR


def demonstrate(buffer: stitcher.EpisodeBuffer) -> None:
    """A scripted expert walks straight to the target. Tensors go in as they are."""
    dot, target = torch.rand(2, LANES, 2)
    for _ in range(STEPS):
        action = torch.nn.functional.normalize(target - dot, dim=-1)
        after = dot + SPEED * action
        done = is_near(after, target)
        row = render(dot, target), action, done.float(), done
        buffer.add(stitcher.Segment(*(x[None] for x in row)))  # One step is [1, LANES, ...].
        dot, target = torch.where(
            done[:, None], torch.rand(2, LANES, 2), torch.stack([after, target])
        )


def plan(policy: torch.nn.Module, frames: torch.Tensor) -> torch.Tensor:
    return policy(frames.flatten(1) / 255).reshape(-1, CHUNK, 2)


@torch.no_grad()
def success(policy: torch.nn.Module) -> float:
    dot, target = torch.rand(2, 1000, 2)
    arrived = is_near(dot, target)
    for _ in range(LOOKS):
        for action in plan(policy, render(dot, target)).unbind(1):
            dot = dot + SPEED * action.clamp(-1, 1)
            arrived |= is_near(dot, target)
    return arrived.float().mean().item()


def train(updates: int, seed: int) -> Iterator[tuple[int, float]]:
    """Yields the updates so far, and the share of episodes that reach the target."""
    torch.manual_seed(seed)
    policy = torch.nn.Sequential(
        torch.nn.Linear(2 * SIZE**2, 128), torch.nn.ReLU(), torch.nn.Linear(128, 2 * CHUNK)
    )
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    yield 0, success(policy)
    with stitcher.EpisodeBuffer(10**6, autoreset="same_step", seed=seed) as buffer:
        demonstrate(buffer)
        buffer.wait()
        loader = buffer.batches(BATCH, only=["obs"], to="torch")  # A thread reads ahead.
        for update, batch in zip(range(1, updates + 1), loader, strict=False):
            chunk = buffer.read(batch.index, range(CHUNK), only=["action"], to="torch")
            errors = (plan(policy, batch.obs) - chunk.action).square().sum(-1)
            optimizer.zero_grad()
            errors[chunk.valid].mean().backward()  # A chunk stops where its episode ends.
            optimizer.step()
            if update % 100 == 0 or update == updates:
                yield update, success(policy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for update, share in train(args.updates, args.seed):
        print(f"update {update:4}  success {share:6.1%}", flush=True)


if __name__ == "__main__":
    main()
