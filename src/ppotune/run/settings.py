"""The settings of a whole run. Imports no torch, so the command line can read it."""

import math
from dataclasses import dataclass, field, fields, replace
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any, Literal

from annotated_types import Gt, Le, Lt

from ppotune.config import NameOrFunction, PPOConfig
from ppotune.engine_config import NF4, EngineConfig, KLConfig, ModelClass, OptimizerName
from ppotune.errors import InputError
from ppotune.redaction import check_url
from ppotune.validation import Count, Options, Positive, Weight, Whole, check_value

Side = Literal["left", "right"]
RewardForm = Literal["probability", "log_odds"]
ScheduleName = Literal["constant", "linear", "cosine"]
DtypeName = Literal["float32", "bfloat16", "float16", "auto"]
# None means unset only as the settings are built. Code that reads them always finds a value.
if TYPE_CHECKING:
    CountOrUnset = int
    WeightOrUnset = float
    NameOrFunctionOrUnset = NameOrFunction
else:
    CountOrUnset = Count | None
    WeightOrUnset = Weight | None
    NameOrFunctionOrUnset = NameOrFunction | None
_UNSET: Any = None
_FOR_PLAIN_TEXT = {"max_new_tokens": 32, "advantage_estimator": "gae", "init_kl_coef": 0.1}
LENGTHS = ("iterations", "epochs", "steps")
"""The ways to give a run's length."""

FOR_SCRIPTS = {
    "model_name": "model",
    "query_dataset": "prompts",
    "dataset_num_proc": None,
    "remove_unused_columns": None,
}
"""Fields of PPOConfig that only a script's own loop reads, and what a run has in their place."""
LOADING = ("revision", "dtype", "load_in_4bit", *NF4, "load_in_8bit")
"""The settings that act only on a model that is given by name."""
REWARDS = ("reward", "reward_model", "judge_rubric")
"""The ways to name a reward."""
OF_SCORES = (
    *("reward_label", "reward_form", "reward_truncation_side", "reward_weights"),
    *("unfinished_penalty", "answer_column", "judge_rubric", "judge_model"),
)
"""The settings that change the scores which a reward of the same name gives."""
_DEFAULT_GROUP_SIZE = 4
_DEFAULT_HORIZON = 2000.0
_SET_BY_THE_RUN = {"num_return_sequences", "max_new_tokens", "max_length"}
_NEEDS = {
    "reward_form": "reward_label",
    "judge_rubric": "judge_model",
    **dict.fromkeys(("judge_model", "judge_url", "judge_concurrency"), "judge_rubric"),
    **dict.fromkeys(NF4, "load_in_4bit"),
    "lora_rank": "lora",
    "lora_alpha": "lora",
    "lora_targets": "lora",
    "dynamic_sampling_rounds": "dynamic_sampling",
    "overlap": "sampler_url",
    "sampler_dir": "sampler_url",
    "sampler_timeout": "sampler_url",
    "sampler_tolerance": "sampler_url",
}
_NEED_EVALUATION = ("eval_samples_per_prompt", "eval_generation_kwargs", "stop_at_reward")
_EXCLUSIVE = (
    *combinations(LENGTHS, 2),
    ("resume", "overwrite"),
    ("mask_unfinished", "unfinished_penalty"),
    ("eval_prompts", "eval_size"),
    ("prompt_column", "prompt_template"),
    ("load_in_4bit", "load_in_8bit"),
)


@dataclass(kw_only=True)
class _Run:
    """A separate base class only so that these fields come before PPOConfig's in --help."""

    model: str | None = None
    """Required: the model to tune, as a Hub name or a folder."""
    prompts: str | None = None
    """Required: a file (text, CSV, JSON, Excel, Parquet), a folder, a glob or a Hub data set."""
    output_dir: str | None = None
    """Required: where the tuned model, the logs and the report go."""
    reward: list[str] = field(default_factory=list)
    """Reward functions, each as FILE.py:FUNCTION or package.module:FUNCTION, or the ready ones
    math_answer, exact_match and json_schema."""
    answer_column: str | None = None
    """The column that the ready rewards compare with. Unset: answer, or schema for json_schema."""
    judge_rubric: str | None = None
    """What a judge should score the responses by. It may name columns, as in {answer}."""
    judge_model: str | None = None
    """The judge's name at its endpoint."""
    judge_url: str | None = field(default=None, repr=False)
    """The judge's OpenAI-style endpoint. Its key, if it has one, is in OPENAI_API_KEY."""
    judge_concurrency: Count = 8
    """Requests that the judge is sent at once."""
    reward_model: str | None = None
    """A sequence classifier to use as a reward: a Hub name or a folder."""
    reward_label: str | None = None
    """The classifier's label to reward."""
    reward_form: RewardForm = "probability"
    """Whether the score is that label's probability or its log-odds, which do not saturate."""
    reward_batch_size: Count = 16
    """Texts that the classifier reads at once."""
    reward_truncation_side: Side = "left"
    """Where a text is cut that is too long for the classifier."""
    reward_weights: list[float] = field(default_factory=list)
    """A weight for each reward in the sum: the classifier's, the functions', then the judge's."""
    reward_retries: Whole = 2
    """How often a reward that raises or times out is called again, after a growing pause."""
    reward_timeout: Positive | None = None
    """Seconds that one call of a reward may take. Unset: no limit."""
    unfinished_penalty: Weight = 0.0
    """Taken off the score of a response that reaches max_new_tokens without ending."""
    keep_special_tokens: bool = False
    """Leave special tokens, such as EOS or <think>, in the responses that functions are given."""
    reward_on_main: bool = False
    """With several ranks, the main one alone loads the reward and scores the responses of all."""

    iterations: Count | None = None
    """Batches to train on. Unset: as many as it takes to see `steps` rows."""
    epochs: Positive | None = None
    """Passes over the prompts, in place of iterations."""
    samples_per_prompt: Count | None = None
    """Responses to each prompt in a batch. Unset: up to 8 where the run chooses grpo for chats, 4
    under grpo or rloo that you name, and otherwise 1."""
    dynamic_sampling: bool = False
    """Replace each group whose rewards are all equal with responses to a new prompt."""
    dynamic_sampling_rounds: Count = 3
    """The most rounds of that in an iteration. Groups that are still equal then stay."""
    mask_unfinished: bool = False
    """Leave responses that were cut off out of the update, and out of their groups."""
    max_new_tokens: CountOrUnset = _UNSET
    """The longest response. Unset: 32 for plain text, and for chats 512 or half the context."""
    stop_sequences: list[str] = field(default_factory=list)
    """Texts that end a response."""
    generation_kwargs: Options = field(default_factory=dict)
    """Further options for sampling, as transformers names them."""
    num_layers_unfrozen: Whole | None = None
    """Train only this many top blocks. Unset: all weights."""
    lora: bool = False
    """Train a LoRA adapter instead of the model's own weights."""
    lora_rank: Annotated[Count, Le(2**14)] = 16
    """The adapter's rank."""
    lora_alpha: Positive | None = None
    """The adapter's output is scaled by this over its rank. Unset: twice the rank."""
    lora_targets: list[str] = field(default_factory=list)
    """The layers to adapt, such as q_proj. Unset: every linear layer but the output head."""
    peft_config: Options = field(default_factory=dict)
    """In place of lora, any PEFT adapter, with the keys of its adapter_config.json."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""
    model_class: ModelClass = "checkpoint"
    """checkpoint loads the class that the checkpoint names, and freezes any vision or audio tower.
    causal_lm trains whatever AutoModelForCausalLM loads, which for some models has no tower."""
    tokenizer: str | None = None
    """A Hub name or a folder. Unset: the model's own."""
    processor_kwargs: Options = field(default_factory=dict)
    """Options of the processor that prepares images, such as max_pixels."""
    train_vision: bool = False
    """Train the vision tower too, or adapt it."""
    has_images: bool = False
    """The run sets this if its prompts have images, so that it reads them when it resumes."""
    dtype: DtypeName | None = None
    """What to load the weights in. auto is the checkpoint's own. Unset: that on a GPU, and float32
    on a CPU."""
    load_in_4bit: bool = False
    """Quantise the model to 4 bits with bitsandbytes. Only an adapter on it can train."""
    bnb_4bit_quant_type: Literal["nf4", "fp4"] | None = None
    """The 4-bit number format. Unset: nf4, or what a saved adapter was trained on."""
    bnb_4bit_use_double_quant: bool | None = None
    """Quantise the scales too, which saves 0.4 bits a weight. Unset: yes, or as the adapter was."""
    load_in_8bit: bool = False
    """Quantise the model to 8 bits with bitsandbytes. Only an adapter on it can train."""
    ref_model: str | None = None
    """The model that KL is measured against. Unset: the model as it starts."""
    teacher_model: str | None = None
    """A model with the same vocabulary to distil from, on the policy's own responses. With one, a
    reward is optional."""
    teacher_coef: Positive = 1.0
    """A token's advantage gains this times the teacher's log-prob minus the policy's."""
    value_model: str | None = None
    """A separate critic: a language model or a causal reward model, with the policy's tokenizer."""
    trust_remote_code: bool = False
    """Let the model and the classifier run code from their repositories."""

    tools: list[str] = field(default_factory=list)
    """Typed functions with docstrings that the model may call, each as FILE.py:FUNCTION."""
    environment_factory: str | None = None
    """A class with reset, public methods as tools and maybe get_reward, as FILE.py:CLASS."""
    env: str | None = None
    """A class with reset and step(response) -> (observation, reward, done), as FILE.py:CLASS."""
    max_turns: Count = 8
    """The most turns of the model in an episode. max_new_tokens is then for one turn."""
    max_episode_tokens: Count | None = None
    """The most tokens in an episode, with its prompt. Unset: the model's context."""
    max_observation_chars: Count = 4000
    """A tool's result or an observation is cut to this length."""
    tool_timeout: Positive = 60.0
    """Seconds that one call of a tool or of an environment may take."""

    sampler_url: str | None = field(default=None, repr=False)
    """A vLLM server that samples the responses. Its key, if it has one, is in VLLM_API_KEY."""
    sampler_dir: str | None = None
    """A folder that the server can read too, through which the weights go. Unset: output_dir."""
    sampler_timeout: Positive = 600.0
    """Seconds that one request to the server may take. A request that fails is made twice more."""
    sampler_tolerance: Positive | None = None
    """The mean gap between the server's log-probs and the trainer's that stops the run after a
    sync. Unset: 0.01 if both compute in fp32, and otherwise 0.15."""
    overlap: bool = False
    """Have the server sample the next batch while this one trains, with weights one step old."""

    prompt_column: str | None = None
    """The column that holds the prompts. Unset: prompt, messages, instruction, conversations, or
    else question, problem or query."""
    prompt_template: str | None = None
    """Makes each prompt from its row's columns, as in 'Q: {question} A:'."""
    chat: bool | None = None
    """Make each prompt of plain text a user's turn, for the model's chat template. Unset: if the
    model has one, and the text is not rendered already."""
    system_prompt: str | None = None
    """The system turn of each prompt that has none. It implies chat."""
    chat_template_kwargs: Options = field(default_factory=dict)
    """Options for the chat template, such as enable_thinking. A column of this name goes on top."""
    continue_final_message: bool = False
    """Have the model go on from a chat's last turn, if that is the assistant's."""
    encoding: str | None = None
    """The encoding of the prompts' text files, such as cp1252. Unset: it is detected."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are cut, as are those that leave no room for the response in the context."""
    truncation_side: Side = "left"
    """Where a long prompt is cut."""

    eval_prompts: str | None = None
    """Prompts to evaluate on, in any form that `prompts` takes."""
    eval_size: Whole | None = None
    """Prompts to hold out for evaluation; 0 turns it off. Unset: a tenth, and at most 64."""
    hold_out: Literal["prompts", "rows"] = "prompts"
    """What is held out: a prompt with all its repeats, or single rows."""
    eval_every: Count = 10
    """Iterations between evaluations, beside those at the start and the end."""
    eval_samples_per_prompt: Count = 1
    """Responses to each prompt in an evaluation."""
    eval_generation_kwargs: Options = field(default_factory=dict)
    """Options for sampling in evaluations, on top of generation_kwargs."""
    metric_fn: str | None = None
    """A function that gives more metrics at each evaluation, as FILE.py:FUNCTION."""
    keep_best: bool = True
    """Keep the model with the best evaluation reward in the folder best."""
    stop_at_reward: float | None = None
    """End the run once an evaluation's reward is at least this."""
    callbacks: list[str] = field(default_factory=list)
    """Functions that get each iteration's metrics and return True to end the run, each as
    FILE.py:FUNCTION."""

    optimizer: OptimizerName = "adam"
    """The 8-bit optimizers and Lion come from bitsandbytes."""
    optimizer_kwargs: Options = field(default_factory=dict)
    """Further options of the optimizer, such as weight_decay."""
    standardise_value_head: bool | None = None
    """Have the value head learn from standardised hidden states, at a rate that suits those.
    Unset: on, unless the critic has blocks of its own, or value_learning_rate or sgd is given."""
    schedule: ScheduleName = "constant"
    """How the learning rate falls to 0 over the run, if it does."""
    warmup: Whole | Annotated[float, Gt(0), Lt(1)] = 0
    """Iterations over which the learning rate first rises, or below 1 their share of the run."""

    checkpoint_every: Count | None = None
    """Iterations between the checkpoints that are kept. Unset: only when the run is stopped."""
    checkpoint_minutes: Weight | None = None
    """Minutes between the checkpoints that guard against a crash, of which each replaces the last.
    0 turns them off. Unset: 5, or more where they would take over a tenth of the time."""
    keep_checkpoints: Count | None = 2
    """Older checkpoints are deleted. None keeps all."""
    resume: bool = False
    """Go on from the newest checkpoint in output_dir."""
    allow_changed_inputs: bool = False
    """Resume although the reward or the model is not the one that the run had."""
    overwrite: bool = False
    """Replace the run that output_dir holds."""
    progress: bool = True
    """Show progress, and responses before and after, in the terminal."""


@dataclass(kw_only=True)
class RunSettings(PPOConfig, _Run):
    """Tune a language model against a reward."""

    reward_model: str | None = None
    """A sequence classifier to use as a reward: a Hub name or a folder."""

    # A run without tuning flags should learn, so these differ from PPOConfig's old defaults.
    batch_size: Annotated[Count, Le(2**20)] = 32
    """Responses in one iteration, on each rank."""
    mini_batch_size: Count | None = None
    """Rows in one optimizer update, before accumulation. Unset: the whole batch."""
    ppo_epochs: Count = 1
    """Passes over each batch."""
    steps: int = 1600
    """Responses to train on in all, on each rank."""
    advantage_estimator: NameOrFunctionOrUnset = _UNSET
    """grpo and rloo compare responses to the same prompt, reinforce++ compares across the batch,
    and gae trains a critic. Or your own function, or FILE.py:FUNCTION. Unset: grpo for chats, and
    gae for plain text or if a critic's setting is given."""
    learning_rate: Weight | None = None  # type: ignore[assignment]
    """Unset: it starts low, and is steered by how far each iteration moves the policy."""
    init_kl_coef: WeightOrUnset = _UNSET
    """The KL coefficient at the start. Unset: 0.1, or 0 with a teacher and no reward."""
    horizon: Positive | None = None  # type: ignore[assignment]
    """Rows over which the adaptive controller moves the coefficient by about a fifth. Unset: 2000,
    or one batch if that is more."""
    use_score_scaling: bool | None = None  # type: ignore[assignment]
    """Divide scores by their running standard deviation. Unset: on, unless scale_by_group_std is
    off."""
    use_score_norm: bool | None = None  # type: ignore[assignment]
    """Subtract the running mean too. Unset: as use_score_scaling."""

    def __post_init__(self) -> None:
        self.unset = {name for name in _FOR_PLAIN_TEXT if getattr(self, name) is None}
        """These have their defaults for plain text, until `run/defaults.py` has decided them."""
        vars(self).update({name: _FOR_PLAIN_TEXT[name] for name in self.unset})
        self.prompt_count = 1
        if self.use_score_scaling is None:
            self.use_score_scaling = self.scale_by_group_std or bool(self.use_score_norm)
        if self.use_score_norm is None:
            self.use_score_norm = self.use_score_scaling
        super().__post_init__()

    def _kl_config(self) -> KLConfig:
        horizon = self.horizon or max(_DEFAULT_HORIZON, self.global_batch_size)
        return replace(super()._kl_config(), horizon=horizon)

    def _default_mini_batch_size(self) -> int:
        return max(1, self.batch_size // self.gradient_accumulation_steps)

    def check(self) -> None:
        super().check()
        check_value("reward_model", self.reward_model, str | None)
        changed = self.changed
        for name in changed.intersection(FOR_SCRIPTS):
            remedy = f"Use {FOR_SCRIPTS[name]}." if FOR_SCRIPTS[name] else "Leave it out."
            raise InputError(f"{name} is for scripts with a loop of their own. {remedy}")
        for name, needed in _NEEDS.items():
            if name in changed and needed not in changed:
                raise InputError(f"{name} has no effect without {needed}. Give both, or neither.")
        for pair in _EXCLUSIVE:
            if changed.issuperset(pair):
                raise InputError(f"{pair[0]} and {pair[1]} exclude each other. Give one of them.")
        for name in changed & {"sampler_url", "judge_url"}:
            check_url(getattr(self, name), name)
        for name in self.generation_kwargs.keys() & _SET_BY_THE_RUN:
            raise InputError(f"generation_kwargs cannot set {name}: the run does. Leave it out.")
        for name in self.eval_generation_kwargs.keys() & (_SET_BY_THE_RUN - {"max_new_tokens"}):
            raise InputError(
                f"eval_generation_kwargs cannot set {name}. Use eval_samples_per_prompt, or the "
                "key max_new_tokens."
            )
        for name in changed.intersection(_NEED_EVALUATION) if self.eval_size == 0 else ():
            raise InputError(f"{name} needs evaluation, which eval_size=0 turns off. Drop one.")
        longest = 1 if "max_new_tokens" in self.unset else self.max_new_tokens
        if self.max_episode_tokens and self.max_episode_tokens <= longest:
            raise InputError(
                f"max_episode_tokens ({self.max_episode_tokens}) counts the prompt too, so it must "
                f"exceed max_new_tokens ({longest}). Change one of the two."
            )
        if self.advantage_estimator in ("grpo", "rloo") and self.group_size == 1:
            raise InputError(
                f"{self.advantage_estimator} compares responses to the same prompt. Set "
                "samples_per_prompt to 2 or more."
            )
        if self.standardise_value_head and not self._critic_is_head:
            raise InputError(
                "standardise_value_head is for a critic that is the policy's value head alone, "
                'under advantage_estimator="gae". Leave it out.'
            )
        if (
            self.dynamic_sampling
            and self.group_size == 1
            and "advantage_estimator" not in self.unset
        ):
            raise InputError("dynamic_sampling needs groups. Set samples_per_prompt to 2 or more.")
        if self.batch_size % self.group_size:
            raise InputError(
                f"batch_size ({self.batch_size}) must be a multiple of samples_per_prompt "
                f"({self.group_size}). Change one of the two."
            )

    def engine_config(self) -> EngineConfig:
        config = super().engine_config()
        # Steering lowers the rate after too large a step, so clipped ratios need no guard.
        ignores_clipped = self.steers_rate and not config.kl.in_loss
        return replace(
            config,
            scores=replace(config.scores, ignores_wild_batches=True),
            advantages=replace(config.advantages, teacher_coef=self.teacher_coef),
            loss=replace(config.loss, length=self.loss_length or self.max_new_tokens),
            critic=config.critic
            and replace(config.critic, standardise=self.standardises_value_head),
            update=replace(config.update, max_ratio_ignores_clipped=ignores_clipped),
            optimizer=replace(config.optimizer, name=self.optimizer, options=self.optimizer_kwargs),
            performance=replace(config.performance, planned_steps=self.length),
        )

    @property
    def changed(self) -> set[str]:
        """The names of the settings that are not at their defaults."""
        return {f.name for f in fields(self) if getattr(self, f.name) not in (f.default, [], {})}

    @property
    def steers_rate(self) -> bool:
        return self.learning_rate is None

    @property
    def loading(self) -> dict[str, Any]:
        """The settings for loading the model that are not at their defaults."""
        changed = self.changed
        return {name: getattr(self, name) for name in LOADING if name in changed}

    @property
    def group_size(self) -> int:
        return self.samples_per_prompt or (_DEFAULT_GROUP_SIZE if self.compares_in_groups else 1)

    @property
    def prompts_per_iteration(self) -> int:
        return self.global_batch_size // self.group_size

    @property
    def eval_options(self) -> dict[str, Any]:
        """The options for sampling in an evaluation."""
        return self.generation_kwargs | self.eval_generation_kwargs

    @property
    def has_fixed_length(self) -> bool:
        """Whether all responses are meant to run to max_new_tokens, and nothing expects an end."""
        options = self.generation_kwargs
        never_ends = options.get("eos_token_id") == -1 and not options.get("stop_strings")
        awaits_end = self.stop_sequences or self.mask_unfinished or self.unfinished_penalty
        return never_ends and not awaits_end

    @property
    def has_reference(self) -> bool:
        return bool(self.init_kl_coef if self.use_reference is None else self.use_reference)

    @property
    def _critic_is_head(self) -> bool:
        return self.has_critic and not (self.value_model or self.num_value_layers)

    @property
    def standardises_value_head(self) -> bool:
        if self.standardise_value_head is not None:
            return self.standardise_value_head
        return self._critic_is_head and self.value_learning_rate is None and self.optimizer != "sgd"

    @property
    def length(self) -> int:
        """Iterations in the run."""
        if self.epochs:
            rows = self.epochs * self.prompt_count * self.group_size
            return math.ceil(round(rows / self.global_batch_size, 9))
        return self.iterations or self.total_ppo_epochs

    @property
    def warmup_iterations(self) -> int:
        return math.floor(self.warmup * self.length + 0.5 if self.warmup < 1 else self.warmup)


def require_essentials(
    given: dict[str, Any], names: tuple[str, ...] = ("model", "prompts", "output_dir")
) -> None:
    for name in names:
        if given[name] is None:
            place = given["resume"] and given["output_dir"]
            cause = f", and no run in {place} names one" if place else ""
            flag = name.replace("_", "-")
            raise InputError(f"{name} is missing{cause}. Give {name}=, or --{flag}.")
