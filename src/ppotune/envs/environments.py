"""What responds to the model in a run: `tools`, `environment_factory` and `env`, checked early."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from ppotune.errors import InputError
from ppotune.user_code.loading import described, load_function


@dataclass(frozen=True)
class Environment:
    """A run's tools and environment class. `build` raises if they could not play an episode."""

    functions: dict[str, Callable[..., Any]]
    schemas: list[dict[str, Any]]
    """The JSON schemas of all tools: first the functions, then the methods."""
    methods: list[str]
    factory: Callable[[], Any] | None
    """Makes each episode's own instance."""
    name: str
    """The name of the environment's class."""
    has_step: bool
    has_get_reward: bool

    @classmethod
    def build(
        cls, tools: Any, environment_factory: Any, env: Any, columns: Collection[str]
    ) -> "Environment | None":
        if env is not None and environment_factory is not None:
            raise InputError("env and environment_factory exclude each other. Give one of them.")
        factory = environment_factory if env is None else env
        listed = tools if isinstance(tools, list | tuple) else [tools]
        functions = [_loaded(tool, "A tool is a function") for tool in listed]
        if factory is None and not functions:
            return None
        instance, methods = None, []
        if factory is not None:
            setting = "environment_factory" if env is None else "env"
            factory = _loaded(factory, f"{setting} is a class, of which each episode gets its own")
            instance = _checked_instance(factory, columns, has_step=env is not None)
        if environment_factory is not None:
            # Inspect the class, since inspecting an instance would run its properties.
            members = inspect.getmembers(type(instance), inspect.isfunction)
            methods = [n for n, _ in members if n[0] != "_" and n not in ("reset", "get_reward")]
        schemas = list(map(_schema, functions + [getattr(instance, name) for name in methods]))
        names = [schema["function"]["name"] for schema in schemas]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two tools have the name {twice[0]}. Rename one.")
        by_name, name = dict(zip(names, functions, strict=False)), type(instance).__name__
        has_step, has_get_reward = env is not None, hasattr(instance, "get_reward")
        return cls(by_name, schemas, methods, factory, name, has_step, has_get_reward)

    @property
    def gives_rewards(self) -> bool:
        return self.has_step or self.has_get_reward

    @property
    def names(self) -> list[str]:
        """The names of the environment and the tools, which must be the same on resuming."""
        return [self.name] * bool(self.factory) + [s["function"]["name"] for s in self.schemas]


def asked_for(function: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {str(name): value for name, value in row.items() if takes_all or name in parameters}


def _loaded(source: Any, rule: str) -> Any:
    source = load_function(source) if isinstance(source, str) else source
    if not callable(source):
        raise InputError(f"{rule}, not this {type(source).__name__}. Give one, or FILE.py:NAME.")
    return source


def _checked_instance(factory: Callable[[], Any], columns: Collection[str], has_step: bool) -> Any:
    try:
        instance = factory()
    except Exception as failure:
        raise InputError(
            f"Making the environment {getattr(factory, '__name__', factory)} raised "
            f"{described(failure)}. It is called without arguments: bind any with partial."
        ) from failure
    row = dict.fromkeys(["prompt", *sorted(map(str, columns))])
    wanted = {"reset": f"any of {', '.join(row)} by keyword"}
    wanted |= {"step": "the response"} if has_step else {}
    wanted |= {"get_reward": "no arguments"} if hasattr(instance, "get_reward") else {}
    for name, arguments in wanted.items():
        try:
            if not callable(method := getattr(instance, name, None)):
                raise TypeError("there is no such method")
            keywords = asked_for(method, row) if name == "reset" else {}
            inspect.signature(method).bind(*[""] * (name == "step"), **keywords)
        except TypeError as failure:
            raise InputError(
                f"{type(instance).__name__}.{name} cannot be called: {failure}. Define it so that "
                f"it takes {arguments}."
            ) from None
    return instance


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return dict(get_json_schema(tool))
    except Exception as failure:  # Type hints are evaluated, and may raise anything.
        raise InputError(
            f"The tool {getattr(tool, '__qualname__', tool)} cannot be described to the model: "
            f"{failure}. Give each argument a type and a line under `Args:` in the docstring. A "
            "method that is no tool needs a name that begins with an underscore."
        ) from failure
