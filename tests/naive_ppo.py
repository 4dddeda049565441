"""PPO as plainly as it can be written: one row and one token at a time. Uses no ppotune code."""

import copy

import torch


def read(model, query, response, temperature):
    """Log-probs over the vocabulary, and the value, where each response token is predicted."""
    tokens = torch.cat([query, response])[None].to(model.pretrained_model.device)
    output = model.pretrained_model(input_ids=tokens, output_hidden_states=True, use_cache=False)
    positions = slice(len(query) - 1, -1)
    logits, states = output.logits[0, positions], output.hidden_states[-1][0, positions]
    return (logits / temperature).log_softmax(-1), model.v_head.summary(states)[:, 0]


class NaivePPO:
    """Each epoch is one update on the whole batch, by SGD."""

    def __init__(self, config, model, reference, rate, read=read):
        self.config, self.rate, self.read = config, rate, read
        self.model, self.reference = copy.deepcopy(model).eval(), copy.deepcopy(reference).eval()
        self.beta = config.init_kl_coef
        self.scores_seen = []

    def step(self, queries, responses, scores, masks=None, temperature=1.0):
        config = self.config
        masks = masks or [[1] * len(response) for response in responses]
        trained = [[t for t, keep in enumerate(mask) if keep] for mask in masks]
        rows = list(zip(queries, responses, trained, strict=True))
        scores = self.processed(scores)

        old_logprobs, old_values, rewards, kls = [], [], [], []
        for (query, response, steps), score in zip(rows, scores, strict=True):
            with torch.no_grad():
                ours, values = self.read(self.model, query, response, temperature)
                theirs, _ = self.read(self.reference, query, response, temperature)
            penalties = [self.penalty(ours[t], theirs[t], response[t]) for t in steps]
            old_logprobs += [ours[t, response[t]].item() for t in steps]
            old_values.append([values[t].item() for t in steps])
            rewards.append([-self.beta * penalty for penalty in penalties])
            rewards[-1][-1] += score
            kls.append(sum(penalties))
        if config.whiten_rewards:
            flat = torch.tensor([r for row in rewards for r in row], dtype=torch.float64)
            mean, deviation = flat.mean().item(), (flat.var().item() + 1e-8) ** 0.5
            rewards = [[(r - mean) / deviation + mean for r in row] for row in rewards]

        advantages = [a for pair in zip(rewards, old_values, strict=True) for a in self.gae(*pair)]
        advantages = torch.tensor(advantages)
        old_values = torch.tensor([value for row in old_values for value in row])
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / (advantages.var() + 1e-8).sqrt()
        for _ in range(config.ppo_epochs):
            old = torch.tensor(old_logprobs), old_values
            self.descend(self.loss(rows, temperature, *old, advantages, returns))

        kl = sum(kls) / len(rows)
        if config.adap_kl_ctrl:
            error = max(-0.2, min(0.2, kl / config.target - 1))
            self.beta *= 1 + error * len(rows) / config.horizon
        return kl

    def processed(self, scores):
        config, scores = self.config, torch.tensor(scores, dtype=torch.float64)
        self.scores_seen += scores.tolist()
        seen = torch.tensor(self.scores_seen, dtype=torch.float64)
        if config.use_score_scaling:
            scores = (scores - seen.mean() * config.use_score_norm) / seen.std()
        if config.score_clip is not None:
            scores = scores.clamp(-config.score_clip, config.score_clip)
        return scores.tolist()

    def penalty(self, ours, theirs, token):
        d = (ours[token] - theirs[token]).item()
        full = (ours.exp() * (ours - theirs)).sum().item()
        return {"kl": d, "abs": abs(d), "mse": d * d / 2, "full": full}[self.config.kl_penalty]

    def gae(self, rewards, values):
        advantages, advantage, next_value = [], 0.0, 0.0
        for reward, value in zip(reversed(rewards), reversed(values), strict=True):
            delta = reward + self.config.gamma * next_value - value
            advantage = delta + self.config.gamma * self.config.lam * advantage
            advantages.insert(0, advantage)
            next_value = value
        return advantages

    def loss(self, rows, temperature, old_logprobs, old_values, advantages, returns):
        config, logprobs, values = self.config, [], []
        for query, response, steps in rows:
            ours, row_values = self.read(self.model, query, response, temperature)
            logprobs += [ours[t, response[t]] for t in steps]
            values += [row_values[t] for t in steps]
        ratio, values = (
            (torch.stack(logprobs).cpu() - old_logprobs).exp(),
            torch.stack(values).cpu(),
        )
        near_ratio = ratio.clamp(1 - config.cliprange, 1 + config.cliprange)
        width = config.cliprange_value
        near_values = old_values + (values - old_values).clamp(-width, width)
        policy = torch.max(-advantages * ratio, -advantages * near_ratio).mean()
        value = torch.max((values - returns) ** 2, (near_values - returns) ** 2).mean() / 2
        return policy + config.vf_coef * value

    def descend(self, loss):
        self.model.zero_grad()
        loss.backward()
        moving = [p for p in self.model.parameters() if p.grad is not None]
        norm = sum(p.grad.square().sum() for p in moving).sqrt().item()
        shrink = min(1, (self.config.max_grad_norm or norm) / norm)
        for p in moving:
            p.data -= self.rate * shrink * p.grad
