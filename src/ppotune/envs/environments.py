"""What responds to the model in a run: `tools`, `environment_factory` and `env`, checked early."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import Prompt
from ppotune.errors import InputError
from ppotune.user_code.copies import own_copy
from ppotune.user_code.loading import described, load_function

ROUTING_COLUMN = "environment"


@dataclass(frozen=True)
class Environment:
    """The tools of an episode, and the class of its environment if it has one."""

    functions: dict[str, Callable[..., Any]]
    schemas: list[dict[str, Any]]
    """The JSON schemas of all tools: first the functions, then the methods."""
    methods: list[str]
    factory: Callable[[], Any] | None
    """Makes each episode's own instance."""
    probe: Any
    """An instance that plays no episode, for inspecting its methods."""
    has_step: bool

    @classmethod
    def build(
        cls, functions: list[Callable[..., Any]], factory: Any, *, has_step: bool
    ) -> "Environment":
        probe, methods = None, []
        if factory is not None:
            setting = "env" if has_step else "environment_factory"
            factory = _loaded(factory, f"{setting} is a class, of which each episode gets its own")
            probe = _instance(factory)
            if not callable(getattr(probe, "reset", None)):
                _require_method(probe, "reset", "the row's columns by keyword")
            if has_step:
                _require_method(probe, "step", "the response", "")
            if hasattr(probe, "get_reward"):
                _require_method(probe, "get_reward", "no arguments")
        if factory is not None and not has_step:
            # Inspect the class, since inspecting an instance would run its properties.
            members = inspect.getmembers(type(probe), inspect.isfunction)
            methods = [n for n, _ in members if n[0] != "_" and n not in ("reset", "get_reward")]
        schemas = list(map(_schema, functions + [getattr(probe, name) for name in methods]))
        names = [schema["function"]["name"] for schema in schemas]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two tools have the name {twice[0]}. Rename one.")
        by_name = dict(zip(names, functions, strict=False))
        return cls(by_name, schemas, methods, factory, probe, has_step)

    @property
    def name(self) -> str:
        return type(self.probe).__name__

    @property
    def has_get_reward(self) -> bool:
        return hasattr(self.probe, "get_reward")

    @property
    def gives_rewards(self) -> bool:
        return self.has_step or self.has_get_reward


@dataclass(frozen=True)
class Environments:
    """A run's environments. With several, a row's column `environment` names its own."""

    by_name: dict[str | None, Environment]

    @classmethod
    def build(cls, tools: Any, environment_factory: Any, env: Any) -> "Environments | None":
        """Raises if they could not play an episode."""
        if env is not None and environment_factory is not None:
            raise InputError("env and environment_factory exclude each other. Give one of them.")
        given = environment_factory if env is None else env
        listed = tools if isinstance(tools, list | tuple) else [tools]
        functions = [_loaded(tool, "A tool is a function") for tool in listed]
        if given is None and not functions:
            return None
        build = partial(Environment.build, functions, has_step=env is not None)
        if isinstance(given, Mapping) and given:
            return cls({str(name): build(factory) for name, factory in given.items()})
        return cls({None: build(given)})

    def __iter__(self) -> Iterator[Environment]:
        return iter(self.by_name.values())

    def of(self, row: Prompt) -> Environment:
        name = None if None in self.by_name else str(row.columns.get(ROUTING_COLUMN))
        if name not in self.by_name:
            raise InputError(
                f"A row has {name} in the column {ROUTING_COLUMN}, which must name one of the "
                f"environments {', '.join(map(str, self.by_name))}. Correct the row."
            )
        return self.by_name[name]

    def reset_arguments(self, row: Prompt, reset: Callable[..., Any]) -> dict[str, Any]:
        offered = {"prompt": row.content} | row.columns
        if None not in self.by_name:
            del offered[ROUTING_COLUMN]
        return {name: own_copy(value) for name, value in _asked_for(reset, offered).items()}

    def reads(self, column: str) -> bool:
        """Whether the column decides which task an episode gets."""
        routes = column == ROUTING_COLUMN and None not in self.by_name
        return routes or any(_asked_for(e.probe.reset, {column: None}) for e in self if e.factory)

    def check_rows(self, prompts: PromptSet) -> None:
        """Raise unless each environment's `reset` can be called with the columns of its rows."""
        columns = dict.fromkeys(self.by_name, prompts.columns)
        if None not in self.by_name:
            columns = {}
            for row in map(prompts.__getitem__, range(len(prompts))):
                self.of(row)
                columns.setdefault(str(row.columns[ROUTING_COLUMN]), frozenset(row.columns))
        for name, own in columns.items():
            if (probe := self.by_name[name].probe) is not None:
                offered = dict.fromkeys(["prompt", *sorted(map(str, own))])
                wanted = f"any of {', '.join(offered)} by keyword"
                _require_method(probe, "reset", wanted, **_asked_for(probe.reset, offered))

    @property
    def has_instances(self) -> bool:
        return any(each.factory for each in self)

    @property
    def names(self) -> list[str]:
        """The names of the environments and the tools, which must be the same on resuming."""
        return [
            name
            for each in self
            for name in [each.name] * bool(each.factory)
            + [schema["function"]["name"] for schema in each.schemas]
        ]


def _asked_for(function: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {str(name): value for name, value in row.items() if takes_all or name in parameters}


def _loaded(source: Any, rule: str) -> Any:
    source = load_function(source) if isinstance(source, str) else source
    if not callable(source):
        raise InputError(f"{rule}, not this {type(source).__name__}. Give one, or FILE.py:NAME.")
    return source


def _instance(factory: Callable[[], Any]) -> Any:
    try:
        return factory()
    except Exception as failure:
        raise InputError(
            f"Making the environment {getattr(factory, '__name__', factory)} raised "
            f"{described(failure)}. It is called without arguments: bind any with partial."
        ) from failure


def _require_method(probe: Any, name: str, takes: str, /, *arguments: Any, **keywords: Any) -> None:
    """Raise unless the method can be called with these arguments. `takes` describes them."""
    try:
        if not callable(method := getattr(probe, name, None)):
            raise TypeError("there is no such method")
        inspect.signature(method).bind(*arguments, **keywords)
    except TypeError as failure:
        raise InputError(
            f"{type(probe).__name__}.{name} cannot be called: {failure}. Define it so that it "
            f"takes {takes}."
        ) from None


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return dict(get_json_schema(tool))
    except Exception as failure:  # Type hints are evaluated, and may raise anything.
        raise InputError(
            f"The tool {getattr(tool, '__qualname__', tool)} cannot be described to the model: "
            f"{failure}. Give each argument a type and a line under `Args:` in the docstring. A "
            "method that is no tool needs a name that begins with an underscore."
        ) from failure
