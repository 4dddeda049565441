"""Sampling on a vLLM server, which loads the policy's weights from files."""

import asyncio
import shutil
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig

from ppotune.errors import InputError
from ppotune.models.residual_init import changes_base
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.sampling.client import Client, ServerError
from ppotune.sampling.params import Request, SamplingParams
from ppotune.types import Trajectory

_ROWS_AT_ONCE = 256
_SECONDS_TO_UNLOAD = 5
# vLLM clamps lower temperatures up to this one, and refuses more stop strings than this.
_LOWEST_TEMPERATURE = 0.01
_MOST_STOP_STRINGS = 4
_HOW_TO_START = "It must be vLLM 0.16 or later, started with VLLM_SERVER_DEV_MODE=1."
_MUST_READ = "It must be able to read {} under that very path; sampler_dir chooses the place."
_NOT_ON_A_SERVER = (
    *("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens"),
)
_RAW, _PROCESSED = "raw_logprobs", "processed_logprobs"


@dataclass(frozen=True)
class ServerInfo:
    """How the server was started, and what it can therefore do."""

    model: str
    context: int
    logprobs_mode: str
    is_fp32: bool
    max_lora_rank: int
    """Zero if the server was started without --enable-lora."""
    watermarks: bool
    reads_fused_experts: bool
    """Whether it can be told that an adapter has its experts fused, as PEFT saves them."""

    @classmethod
    async def of(cls, client: Client) -> "ServerInfo":
        models = await client.call("/v1/models", remedy=_HOW_TO_START)
        info = await client.call("/server_info?config_format=json", remedy=_HOW_TO_START)
        try:
            config = info.json()["vllm_config"]
            model, lora = config["model_config"], config["lora_config"] or {}
            return cls(
                model=models.json()["data"][0]["id"],
                context=model["max_model_len"],
                logprobs_mode=model["logprobs_mode"],
                is_fp32=model["dtype"] == "torch.float32" and not model["quantization"],
                max_lora_rank=lora.get("max_lora_rank", 0),
                reads_fused_experts=bool(lora.get("enable_mixed_moe_lora_format")),
                watermarks=bool(config.get("watermark_config")),
            )
        except (ValueError, LookupError, TypeError) as failure:
            raise InputError(
                f"The server at {client.address} does not describe itself. {_HOW_TO_START}"
            ) from failure

    def require_model(self, policy: PreTrainedModelWrapper, lora_rank: int) -> None:
        """`lora_rank` is zero for a model whose own weights train."""
        if policy.is_encoder_decoder:
            raise InputError("A server samples from causal models only. Leave sampler_url out.")
        if lora_rank > self.max_lora_rank:
            raise InputError(
                f"This run trains an adapter of rank {lora_rank}. Start the server with "
                "--enable-lora, and a --max-lora-rank of at least that."
            )
        if lora_rank and _adapts_experts(policy) and not self.reads_fused_experts:
            raise InputError(
                "This run's adapter covers a mixture of experts. Start a server that has "
                "--enable-mixed-moe-lora-format with that flag, or adapt only the attention, as "
                "with lora_targets q_proj k_proj v_proj o_proj."
            )
        if self.max_lora_rank and not lora_rank:
            raise InputError(
                "This run trains the model's own weights, and reloading those would crash a server "
                "with --enable-lora. Start it without that flag, or train an adapter."
            )
        if self.logprobs_mode not in (_RAW, _PROCESSED):
            raise InputError(
                f"The server gives {self.logprobs_mode}. Start it without --logprobs-mode."
            )

    def require_sampling(self, params: SamplingParams, longest_row: int) -> None:
        unsupported = [*params.hf_kwargs]
        if params.do_sample and params.temperature < _LOWEST_TEMPERATURE:
            unsupported.append(f"a temperature below {_LOWEST_TEMPERATURE}")
        if params.top_p < 1 and params.min_p > 0:
            # vLLM applies the two in the opposite order to transformers, which keeps other tokens.
            unsupported.append("min_p beside top_p")
        if unsupported:
            raise InputError(
                f"A server cannot sample with {unsupported[0]}. Leave that out, or sampler_url."
            )
        if longest_row > self.context:
            raise InputError(
                f"A row may grow to {longest_row} tokens, and the server takes {self.context}. "
                "Raise its --max-model-len, or lower max_prompt_tokens or max_episode_tokens."
            )

    def require_logprobs(self, params: SamplingParams) -> None:
        if obstacle := self.logprobs_obstacle(params):
            raise InputError(obstacle)

    def logprobs_obstacle(self, params: SamplingParams) -> str | None:
        """Why the server's log-probs are not the policy's own at this temperature, if so.

        Raw ones ignore the temperature. Processed ones are renormalised after top-k and the like.
        """
        fitting = [_RAW] * (params.temperature == 1) + [_PROCESSED] * (not params.biases)
        if self.logprobs_mode in fitting:
            return None
        options = [f"temperature={params.temperature:g}"] * (params.temperature != 1)
        remedy = (
            f"Start it with --logprobs-mode {fitting[0]}."
            if fitting
            else "Train at temperature 1, or with the temperature alone."
        )
        return (
            f"With {' and '.join([*options, *params.biases])}, the server does not give the "
            f"log-probs that importance weights need. {remedy}"
        )


Job = Future[list[Trajectory]]


class VllmSampler:
    """Samples on a vLLM server. Every rank must call `sync_weights` first.

    Args:
        folder: Where the weights are written, and used for nothing else. Adapters are named after
            it, so its name must be new to the server, and the same on all ranks.
        is_main: Whether this rank is the one that tells the server to load the weights.
    """

    def __init__(
        self, client: Client, policy: PreTrainedModelWrapper, folder: Path, *, is_main: bool = True
    ) -> None:
        self._client, self._policy, self._folder, self._is_main = client, policy, folder, is_main
        self.info = client.run(ServerInfo.of(client))
        self.version: int | None = None
        """The version of the weights that the server holds."""
        self.info.require_model(policy, adapter_rank(policy))

    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[Trajectory]:
        """The trajectories have no log-probs if `info.logprobs_obstacle` gives a reason."""
        return self.result(self.submit(requests, params))

    def result(self, job: Job) -> list[Trajectory]:
        return self._client.wait(job)

    def submit(self, requests: Sequence[Request], params: SamplingParams) -> Job:
        self.info.require_sampling(params, max((r.max_length for r in requests), default=0))
        rows = [request.copy(number) for request in requests for number in range(params.n)]
        return self._client.start(self._draw_all(rows, params))

    def sync_weights(self, version: int) -> None:
        """Load the policy's weights into the server. No rank may have a request in flight."""
        if version == self.version:
            return
        self.release_weights()
        self._policy.save_pretrained(self._path(version))
        if self._is_main:
            load = self._load_adapter if self.info.max_lora_rank else self._load_weights
            self._client.run(load(self._path(version)))
        self.version = version

    def release_weights(self) -> None:
        """Unload the present version's adapter, if the server still runs, and delete its files."""
        if self.version is None or not self._is_main:
            return
        path, self.version = self._path(self.version), None
        if self.info.max_lora_rank:
            call = self._client.call("/v1/unload_lora_adapter", {"lora_name": path.name}, remedy="")
            with suppress(ServerError, TimeoutError):
                self._client.run(asyncio.wait_for(call, _SECONDS_TO_UNLOAD))
        shutil.rmtree(path, ignore_errors=True)

    def _path(self, version: int | None) -> Path:
        # An adapter gets a new name each time, since vLLM's prefix cache is keyed by name.
        return self._folder / f"{self._folder.name}-{version}"

    async def _load_adapter(self, path: Path) -> None:
        remedy = f"It needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. {_MUST_READ.format(path)}"
        # Not `load_inplace`, with which vLLM 0.16 would read the files again for every request.
        body: dict[str, Any] = {"lora_name": path.name, "lora_path": str(path)}
        body |= {"is_3d_lora_weight": True} if _adapts_experts(self._policy) else {}
        try:
            await self._client.call("/v1/load_lora_adapter", body, remedy=remedy)
        except ServerError as failure:
            # The name is unique, so this error means that an attempt with a lost reply succeeded.
            if "has already been loaded" not in str(failure):
                raise

    async def _load_weights(self, path: Path) -> None:
        """After a failure the server stays paused, since it may hold a part of the weights."""
        call = self._client.call
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        await call("/pause", {}, remedy=_HOW_TO_START)
        await call("/collective_rpc", reload, remedy=_MUST_READ.format(path))
        await call("/reset_prefix_cache", {}, remedy=_HOW_TO_START)
        await call("/resume", {}, remedy=_HOW_TO_START)

    async def _draw_all(self, rows: Sequence[Request], params: SamplingParams) -> list[Trajectory]:
        """Sends one HTTP request per row, since each row has its own seed and length limits."""
        slots = asyncio.Semaphore(params.n * (params.batch_size or _ROWS_AT_ONCE))

        async def draw(row: Request) -> Trajectory:
            async with slots:
                return await self._draw(row, params)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(draw(row)) for row in rows]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _draw(self, request: Request, params: SamplingParams) -> Trajectory:
        """Sample until `params` or the length limit ends the response, asking again if needed.

        The server may stop early: it can apply a length limit or stop tokens from the model's
        files, whatever we send.
        """
        tokens: list[int] = []
        logprobs: list[float] = []
        while not tokens or not (len(tokens) >= request.max_new_tokens or params.has_ended(tokens)):
            body = self._body(request, params, tokens)
            remedy = "See its log. If it has been restarted, resume the run."
            response = await self._client.call("/v1/completions", body, remedy=remedy)
            choice = response.json()["choices"][0]
            if choice["finish_reason"] not in ("stop", "length") or not choice["token_ids"]:
                raise ServerError(
                    f"The server at {self._client.address} broke off a response. Check that no "
                    "other run uses it."
                )
            tokens = params.cut(tokens + choice["token_ids"])
            logprobs += choice["logprobs"]["token_logprobs"]
        own = replace(params, lengths={"min_new_tokens": request.min_new_tokens})
        is_own = not self.info.logprobs_obstacle(own)
        known = torch.tensor(logprobs[: len(tokens)]) if is_own else None
        return replace(params.trajectory(request, tokens, known), policy_version=self.version)

    def _body(self, request: Request, params: SamplingParams, begun: list[int]) -> dict[str, Any]:
        """Neutral values are sent too, or the model's generation_config would fill them in."""
        least = min(request.min_new_tokens, request.max_new_tokens) if params.stop_ids else 0
        strings = params.stop_strings.strings if params.stop_strings else ()
        return {
            "model": self._path(self.version).name if self.info.max_lora_rank else self.info.model,
            "prompt": [*request.prompt, *begun],
            "max_tokens": request.max_new_tokens - len(begun),
            "min_tokens": max(least - len(begun), 0),
            "seed": request.seed + len(begun) * 2**32,
            "temperature": params.temperature if params.do_sample else 0.0,
            "top_k": params.top_k,
            "top_p": params.top_p,
            "min_p": params.min_p,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": True,
            "stop_token_ids": params.stop_ids,
            "stop": strings[:_MOST_STOP_STRINGS],
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            **({"watermarking": False} if self.info.watermarks else {}),
        }


def adapter_rank(policy: PreTrainedModelWrapper) -> int:
    """The policy's largest LoRA rank, or zero without an adapter."""
    if not policy.is_peft_model:
        return 0
    config = policy.pretrained_model.active_peft_config
    if not isinstance(config, LoraConfig):
        raise InputError(
            "A server takes no adapter but LoRA. Train that, or leave sampler_url out."
        )
    init = config.init_lora_weights
    unsupported = [name for name in _NOT_ON_A_SERVER if getattr(config, name, None)]
    unsupported += ["bias"] * (config.bias != "none")
    unsupported += [f'init_lora_weights="{init}"'] * changes_base(config)
    if unsupported:
        raise InputError(
            f"vLLM cannot serve an adapter with {unsupported[0]}. Leave that out, or sampler_url."
        )
    return int(max([config.r, *(config.rank_pattern or {}).values()]))


def _adapts_experts(policy: PreTrainedModelWrapper) -> bool:
    return any(".experts." in name for name in policy.pretrained_model.targeted_parameter_names)
