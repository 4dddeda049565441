"""Samples responses a few tokens at a time, so that a page can show them as they grow."""

from collections.abc import Iterator
from dataclasses import replace

from ppotune.data.rows import Prompt
from ppotune.engine_config import FastPath
from ppotune.errors import Notices
from ppotune.rating.ratings import Response
from ppotune.rollouts import continuation
from ppotune.run.components import RunComponents
from ppotune.run.worker import prompt_encoder, sampling_options
from ppotune.sampling.params import SamplingParams
from ppotune.training.sampler import PolicySampler

_TOKENS_AT_A_TIME = 6


class Responder:
    def __init__(self, parts: RunComponents, sampler: PolicySampler) -> None:
        self._parts, self._sampler, self._notices = parts, sampler, Notices()
        self.encoder = prompt_encoder(parts)
        options, model = sampling_options(parts, is_training=True), parts.policy.pretrained_model
        params = SamplingParams.parse(options, model, parts.tokenizer, parts.settings.temperature)
        self.params = replace(params, will_continue=True)

    def stream(self, prompt: Prompt, count: int) -> Iterator[list[Response]]:
        """Gives all `count` responses each time that they have grown."""
        model, most = self._parts.policy.pretrained_model, self._parts.settings.max_new_tokens
        responses, length = [Response(prompt_ids=tuple(self.encoder(prompt).ids))] * count, 0
        while length < most and not all(each.finished for each in responses):
            size = min(self._step(length, most), most - length)
            params = replace(self.params, lengths={"max_new_tokens": size})
            running = {row: each for row, each in enumerate(responses) if not each.finished}
            requests = [
                params.request(row, each.prompt_ids + each.ids, model, None, self._notices)
                for row, each in running.items()
            ]
            for row, new in zip(running, self._sampler.sample(requests, params), strict=True):
                responses[row] = self._grown(
                    running[row], new.response, new.finish_reason == "stop"
                )
            length += size
            yield list(responses)

    def _step(self, length: int, most: int) -> int:
        if self._parts.policy.is_encoder_decoder:
            return most
        # Without a cache that lasts between calls, each reads the whole text again.
        has_cache = {FastPath.DECODE_LOOP, FastPath.KEPT_PREFIX} <= self._sampler.runner.paths
        return _TOKENS_AT_A_TIME if has_cache else max(_TOKENS_AT_A_TIME, length // 2)

    def _grown(self, response: Response, new: tuple[int, ...], finished: bool) -> Response:
        ids = response.ids + new
        context = [] if self._parts.policy.is_encoder_decoder else list(response.prompt_ids)
        # The next token may complete a character.
        text = continuation(self._parts.tokenizer, context, list(ids)).rstrip("\ufffd")
        return replace(response, text=text, finished=finished, ids=ids)
