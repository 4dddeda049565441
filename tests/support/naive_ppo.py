"""PPO as plainly as it can be written: one row and one token at a time. Uses no ppotune code."""

import copy
import math
from statistics import mean, variance

import torch


def read(model, query, response, temperature):
    """Log-probs over the vocabulary, and the value, where each response token is predicted."""
    inner = model.pretrained_model
    options = {"output_hidden_states": True, "use_cache": False}
    query, response = query.to(inner.device), response.to(inner.device)
    if inner.config.is_encoder_decoder:
        start = response.new_tensor([inner.config.decoder_start_token_id])
        decoder = torch.cat([start, response[:-1]])[None]
        output = inner(input_ids=query[None], decoder_input_ids=decoder, **options)
        logits, states = output.logits[0], output.decoder_hidden_states[-1][0]
    else:
        output = inner(input_ids=torch.cat([query, response])[None], **options)
        positions = slice(len(query) - 1, -1)
        logits, states = output.logits[0, positions], output.hidden_states[-1][0, positions]
    return (logits / temperature).log_softmax(-1), model.v_head.summary(states)[:, 0]


def read_critic(critic, query, response):
    if hasattr(critic, "v_head"):
        return read(critic, query, response, 1.0)[1]
    tokens = torch.cat([query.cpu(), response.cpu()])[None].to(critic.device)
    states = critic.base_model(input_ids=tokens).last_hidden_state
    return critic.score(states)[0, len(query) - 1 : -1, 0]


class NaivePPO:
    """Each epoch shuffles the rows, and updates by SGD on one minibatch after another."""

    def __init__(self, config, model, reference, rate, critic=None):
        self.config, self.rate = config, rate
        self.model, self.critic = copy.deepcopy((model, critic))
        self.reference = copy.deepcopy(reference or model).eval()
        self.trained = torch.nn.ModuleList(filter(None, [self.model, self.critic])).eval()
        self.beta = config.init_kl_coef
        self.estimator = config.advantage_estimator
        self.kl_in_loss = config.kl_in_loss
        if self.kl_in_loss is None:
            self.kl_in_loss = self.estimator == "grpo" and config.kl_penalty != "full"
        self.scores_seen, self.norms, self.steps = [], [], 0
        self.shuffler = torch.Generator().manual_seed(config.seed)

    def look(self, query, response, temperature):
        logprobs, values = read(self.model, query, response, temperature)
        if self.critic is not None:
            values = read_critic(self.critic, query, response)
        return logprobs, values if self.estimator == "gae" else torch.zeros_like(values)

    def step(self, queries, responses, scores, masks=None, temperature=1.0, sampled=None):
        config = self.config
        masks = masks or [[1] * len(response) for response in responses]
        trained = [[t for t, keep in enumerate(mask) if keep] for mask in masks]
        rows = list(zip(queries, responses, trained, strict=True))
        scores = self.processed(scores)

        old_logprobs, ref_logprobs, old_values, rewards, kls = [], [], [], [], []
        for (query, response, steps), score in zip(rows, scores, strict=True):
            with torch.no_grad():
                ours, values = self.look(query, response, temperature)
                theirs, _ = read(self.reference, query, response, temperature)
            penalties = [self.penalty(ours[t], theirs[t], response[t]) for t in steps]
            old_logprobs += [ours[t, response[t]].item() for t in steps]
            ref_logprobs += [theirs[t, response[t]].item() for t in steps]
            old_values.append([values[t].item() for t in steps])
            rewards.append([0 if self.kl_in_loss else -self.beta * each for each in penalties])
            rewards[-1][-1] += score
            kls.append(sum(penalties))
        if config.whiten_rewards:
            flat = [r for row in rewards for r in row]
            middle, deviation = mean(flat), (variance(flat) + 1e-8) ** 0.5
            rewards = [[(r - middle) / deviation + middle for r in row] for row in rewards]

        advantages, returns = self.estimate(queries, rewards, old_values)
        old_logprobs = torch.tensor(old_logprobs)
        if sampled is not None:
            theirs = [row[t] for row, steps in zip(sampled, trained, strict=True) for t in steps]
            ratios = (old_logprobs - torch.tensor(theirs)).exp()
            advantages = advantages * ratios.clamp(max=config.max_importance_weight)
        old_values = torch.tensor([value for row in old_values for value in row])
        fixed = old_logprobs, torch.tensor(ref_logprobs), old_values, advantages, returns
        by_row = [column.split([len(steps) for steps in trained]) for column in fixed]
        for _ in range(config.ppo_epochs):
            order = torch.randperm(len(rows), generator=self.shuffler)
            for chosen in order.split(config.mini_batch_size * config.gradient_accumulation_steps):
                own = [torch.cat([column[row] for row in chosen]) for column in by_row]
                self.descend(self.loss([rows[row] for row in chosen], temperature, *own))

        kl = sum(kls) / len(rows)
        if config.adap_kl_ctrl:
            error = max(-0.2, min(0.2, kl / config.target - 1))
            self.beta *= 1 + error * len(rows) / config.horizon
        self.steps += 1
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
        kinds = {"kl": d, "abs": abs(d), "mse": d * d / 2, "k3": math.exp(-d) - 1 + d, "full": full}
        return kinds[self.config.kl_penalty]

    def estimate(self, queries, rewards, values):
        """Advantages and returns, token after token."""
        if self.estimator in ("grpo", "rloo"):
            each = [self.within_group(row, queries, rewards) for row in range(len(queries))]
            advantages = torch.tensor(
                [a for a, row in zip(each, rewards, strict=True) for _ in row]
            )
            return advantages, torch.zeros_like(advantages)
        pairs = zip(rewards, values, strict=True)
        advantages = torch.tensor([a for pair in pairs for a in self.gae(*pair)])
        returns = advantages + torch.tensor([value for row in values for value in row])
        return (advantages - advantages.mean()) / (advantages.var() + 1e-8).sqrt(), returns

    def within_group(self, row, queries, rewards):
        own = sum(rewards[row])
        alike = [i for i, query in enumerate(queries) if query.equal(queries[row]) and i != row]
        others = [sum(rewards[i]) for i in alike]
        if self.estimator == "rloo":
            return own - mean(others)
        scale = (variance([own, *others]) + 1e-8) ** 0.5 if self.config.scale_by_group_std else 1
        return (own - mean([own, *others])) / scale

    def gae(self, rewards, values):
        lam = self.config.lam if self.estimator == "gae" else 1
        advantages, advantage, next_value = [], 0.0, 0.0
        for reward, value in zip(reversed(rewards), reversed(values), strict=True):
            delta = reward + self.config.gamma * next_value - value
            advantage = delta + self.config.gamma * lam * advantage
            advantages.insert(0, advantage)
            next_value = value
        return advantages

    def loss(self, rows, temperature, old_logprobs, ref_logprobs, old_values, advantages, returns):
        config, columns = self.config, []
        for query, response, steps in rows:
            ours, values = self.look(query, response, temperature)
            entropies = -(ours.exp() * ours).sum(-1)
            columns += [torch.stack([ours[t, response[t]], values[t], entropies[t]]) for t in steps]
        logprobs, values, entropies = torch.stack(columns).cpu().T

        ratio, d = (logprobs - old_logprobs).exp(), logprobs - ref_logprobs
        highest = 1 + (config.cliprange_high or config.cliprange)
        lengths, own = [len(steps) for _, _, steps in rows], ratio
        if config.policy_loss == "gspo":
            own = torch.cat(
                [row.log().mean().exp().expand(len(row)) for row in ratio.split(lengths)]
            )
        losses = torch.max(
            -advantages * own, -advantages * own.clamp(1 - config.cliprange, highest)
        )
        if config.policy_loss == "cispo":
            losses = -advantages * logprobs * ratio.detach().clamp(max=highest)
        losses = losses - config.entropy_coef * entropies
        if self.kl_in_loss:
            kinds = {"kl": d * d / 2, "mse": d * d / 2, "abs": d.abs(), "k3": (-d).exp() - 1 + d}
            kinds["k3"] = kinds["k3"] * ratio
            losses = losses + self.beta * kinds[config.kl_penalty]
        if self.estimator == "gae":
            width = config.cliprange_value
            near_values = old_values + (values - old_values).clamp(-width, width)
            errors = torch.max((values - returns) ** 2, (near_values - returns) ** 2)
            losses = losses + config.vf_coef * errors / 2
        averages = {
            "token": losses.mean(),
            "sequence": sum(row.mean() for row in losses.split(lengths)) / len(rows),
            "constant": losses.sum() / len(rows) / (config.loss_length or 256),
        }
        loss = averages[config.loss_averaging]
        for query, response, _ in rows if config.router_aux_loss_coef else ():
            loss = loss + config.router_aux_loss_coef * self.imbalance(query, response) / len(rows)
        return loss

    def imbalance(self, query, response):
        """transformers' own balancing loss, on one row without its last token."""
        inner = self.model.pretrained_model
        tokens = torch.cat([query.cpu(), response.cpu()[:-1]])[None].to(inner.device)
        return inner(input_ids=tokens, output_router_logits=True).aux_loss.cpu()

    def descend(self, loss):
        self.trained.zero_grad()
        loss.backward()
        if self.steps < self.config.critic_warmup_steps:
            self.model.pretrained_model.zero_grad()
        moving = [p for p in self.trained.parameters() if p.grad is not None]
        norm = sum(p.grad.square().sum() for p in moving).sqrt().item()
        self.norms.append(norm)
        shrink = min(1, (self.config.max_grad_norm or norm) / norm)
        for p in moving:
            p.data -= self.rate * shrink * p.grad
