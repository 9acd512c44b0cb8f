"""PPO on Pong as one plain PyTorch loop, in CleanRL's manner, with RND if asked.

It has the Nature CNN and our workload's settings, and keeps its rollout on the device as uint8.
"""

import argparse
from pathlib import Path

import torch
from ale_py.vector_env import AtariVectorEnv
from torch import nn
from torch.distributions import Categorical
from update_log import log_update

GAMES, LENGTH, EPOCHS, MINIBATCHES = 32, 128, 4, 4
GAMMA, LAMBDA, CLIP, PREDICTED_SHARE = 0.99, 0.95, 0.1, 0.25
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def network(channels: int, *sizes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for shape in ((channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers += [nn.Conv2d(*shape), nn.ReLU()]
    layers.append(nn.Flatten())
    for inputs, outputs in zip((3136, *sizes), sizes, strict=False):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1]).to(DEVICE, memory_format=torch.channels_last)


def floats(frames: torch.Tensor) -> torch.Tensor:
    return frames.contiguous(memory_format=torch.channels_last) / 255


def advantages(rewards: torch.Tensor, values: torch.Tensor, goes_on: torch.Tensor) -> torch.Tensor:
    """For each head, in the last axis."""
    result, following = torch.zeros_like(rewards), 0
    for t in reversed(range(LENGTH)):
        error = rewards[t] + GAMMA * goes_on[t] * values[t + 1] - values[t]
        result[t] = following = error + GAMMA * LAMBDA * goes_on[t] * following
    return result


def train(steps: int, uses_rnd: bool, root: Path) -> None:
    games = AtariVectorEnv("pong", GAMES, autoreset_mode="SameStep", use_fire_reset=False)
    choices, heads = int(games.single_action_space.n), 1 + uses_rnd
    policy = network(4, 512, choices + heads)
    target, predictor = network(1, 512), network(1, 512, 512, 512)
    trained = [*policy.parameters(), *(predictor.parameters() if uses_rnd else ())]
    adam = torch.optim.Adam(trained, 2.5e-4, eps=1e-5)
    frames = torch.zeros(LENGTH + 1, GAMES, 4, 84, 84, dtype=torch.uint8, device=DEVICE)
    actions = torch.zeros(LENGTH, GAMES, dtype=torch.long, device=DEVICE)
    log_probs = torch.zeros(LENGTH, GAMES, device=DEVICE)
    values = torch.zeros(LENGTH + 1, GAMES, heads, device=DEVICE)
    rewards, goes_on = torch.zeros_like(values[1:]), torch.ones_like(values[1:])
    frames[-1] = torch.as_tensor(games.reset(seed=0)[0])
    sample = floats(frames[-1, :, -1:])
    mean, deviation = sample.mean(0), sample.std(0) + 0.05

    def novelty(stacks: torch.Tensor) -> torch.Tensor:
        x = ((floats(stacks[:, -1:]) - mean) / deviation).clamp(-5, 5)
        with torch.no_grad():
            features = target(x)
        return (predictor(x) - features).square().mean(1)

    for done in range(GAMES * LENGTH, steps + 1, GAMES * LENGTH):
        frames[0] = frames[-1]
        with torch.no_grad():
            for t in range(LENGTH):
                logits, values[t] = policy(floats(frames[t])).split([choices, heads], 1)
                distribution = Categorical(logits=logits)
                actions[t] = distribution.sample()
                log_probs[t] = distribution.log_prob(actions[t])
                seen, reward, ended, cut, _ = games.step(actions[t].cpu().numpy())
                frames[t + 1], rewards[t, :, 0] = torch.as_tensor(seen), torch.as_tensor(reward)
                goes_on[t, :, 0] = torch.as_tensor(~(ended | cut))
                if uses_rnd:
                    rewards[t, :, 1] = novelty(frames[t + 1])
            values[-1] = policy(floats(frames[-1]))[:, choices:]
            if uses_rnd:
                rewards[..., 1] /= rewards[..., 1].std() / (1 - GAMMA)
        gains = advantages(rewards, values, goes_on)
        columns = (frames[:-1], frames[1:], actions, log_probs, gains.sum(2), gains + values[:-1])
        stacks, following, *rest = (x.flatten(0, 1) for x in columns)
        for _ in range(EPOCHS):
            for rows in torch.randperm(GAMES * LENGTH, device=DEVICE).chunk(MINIBATCHES):
                action, old, gain, returns = (x[rows] for x in rest)
                logits, value = policy(floats(stacks[rows])).split([choices, heads], 1)
                distribution, gain = Categorical(logits=logits), (gain - gain.mean()) / gain.std()
                ratio = (distribution.log_prob(action) - old).exp()
                loss = -torch.min(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain).mean()
                loss += (
                    0.5 * (value - returns).square().mean() - 0.01 * distribution.entropy().mean()
                )
                if uses_rnd:
                    loss += novelty(following[rows[: int(PREDICTED_SHARE * len(rows))]]).mean()
                adam.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(trained, 0.5)
                adam.step()
        log_update(root, done, loss=loss.item())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["ppo", "rnd"])
    parser.add_argument("steps", type=int)
    parser.add_argument("--root_dir", type=Path, required=True)
    options = parser.parse_args()
    train(options.steps, options.workload == "rnd", options.root_dir)
