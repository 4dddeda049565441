"""Decides the settings whose defaults depend on the model and on the prompts."""

from ppotune.errors import InputError
from ppotune.run.settings import RunSettings

_CHAT_TOKENS = 512
_LARGEST_GROUP = 8
_OF_A_CRITIC = (
    *("value_model", "num_value_layers", "value_learning_rate", "standardise_value_head"),
    *("critic_warmup_steps", "vf_coef", "cliprange_value", "gamma", "lam", "whiten_rewards"),
)


def settle_estimator(settings: RunSettings, *, is_chat: bool, has_value_model: bool) -> None:
    """Chats get groups: in a run of ordinary length, a critic explains little of their rewards."""
    if "advantage_estimator" in settings.unset:
        sizes = (n for n in range(1, _LARGEST_GROUP + 1) if settings.batch_size % n == 0)
        size = settings.samples_per_prompt or max(sizes)
        wants_critic = has_value_model or settings.changed.intersection(_OF_A_CRITIC)
        if is_chat and size > 1 and not wants_critic:
            settings.advantage_estimator, settings.samples_per_prompt = "grpo", size
        settings.unset -= {"advantage_estimator"}
        settings.check()


def settle_for_teacher_alone(settings: RunSettings, *, has_reference: bool) -> None:
    """A critic or a group has nothing to estimate, and a reference would only hold back."""
    if "init_kl_coef" in settings.unset and not (has_reference or settings.use_reference):
        settings.init_kl_coef = 0.0
    if "advantage_estimator" in settings.unset:
        # In the reward, KL would be all there is, and so be scaled up to unit variance.
        settings.kl_in_loss = settings.kl_in_loss is not False
        settings.advantage_estimator = "reinforce++"
        settings.unset -= {"advantage_estimator"}
        settings.check()


def settle_response_length(settings: RunSettings, *, is_chat: bool, context: int | None) -> None:
    """A chat's response may be long, but leaves half of the context to its prompt."""
    if "max_new_tokens" in settings.unset and is_chat:
        rooms = (limit // 2 for limit in (context, settings.max_episode_tokens) if limit)
        settings.max_new_tokens = min([_CHAT_TOKENS, *rooms])
    settings.unset -= {"max_new_tokens"}


def settle_run_length(settings: RunSettings, prompts: int, *, is_stream: bool) -> None:
    if settings.epochs and is_stream:
        raise InputError(
            "epochs needs the number of prompts, and a stream has none. Set iterations."
        )
    settings.prompt_count = prompts
