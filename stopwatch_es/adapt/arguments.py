"""Checks and documents the options of the `EarlyStopping` classes."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

SCORE_HINT = 'To monitor a score, use EarlyStopping(mode="max", min_delta=eps, path_to_save=save_path).'
OPTION_BY_EXTERNAL_NAME = {  # other libraries' names for the options
    **dict.fromkeys(["filepath", "path", "save_path"], "path_to_save"),
    **dict.fromkeys(["delta", "eps", "early_stopping_threshold"], "min_delta"),
    "early_stopping_patience": "patience",
    "stopping_threshold": "target",
    "divergence_threshold": "divergence",
}
ARGS_SECTION = re.compile(r"\n*^Args:((?:\n {4}.*)+)", re.MULTILINE)
ARGS_ENTRY = re.compile(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def get_arguments(local_variables: Mapping[str, object]) -> dict[str, Any]:
    """Return a method's arguments by name, without `self`, given `locals()` from its first line."""
    return {name: value for name, value in local_variables.items() if name not in ("self", "__class__")}


def document_options[Class: type[Any]](stopper_class: type) -> Callable[[Class], Class]:
    """Return a class decorator that lists each `__init__` parameter under `Args` in the class's docstring.

    Each description comes from the docstring of the class, of its bases, or of `stopper_class`. The decorator
    also makes `__init__` raise `TypeError` on another library's name for an option, such as `filepath`.
    """

    def decorate_class(cls: Class) -> Class:
        """Add `Args` to the docstring of `cls`, and make `__init__` reject other libraries' option names."""
        init = cls.__init__
        init.__qualname__ = f"{cls.__qualname__}.__init__"  # a TypeError shows it, and it may be a base's
        _, *names = inspect.signature(init).parameters

        @wraps(init)
        def check_names_and_init(self: object, *args: object, **options: object) -> None:
            """Raise `TypeError` on another library's name for an option, or else call `__init__`."""
            _check_option_names(dict(zip(names, args, strict=False)) | options, names)
            init(self, *args, **options)

        cls.__doc__ = _build_docstring(cls.__mro__ + stopper_class.__mro__, names)
        cls.__init__ = check_names_and_init
        return cls

    return decorate_class


def _build_docstring(classes: tuple[type, ...], option_names: list[str]) -> str:
    """Return the docstring of `classes[0]` with a new `Args` section that lists `option_names`.

    Each description is copied from the first of `classes` whose docstring has one.
    """
    package_classes = [cls for cls in classes if cls.__module__.startswith("stopwatch_es")]
    docstrings = [inspect.cleandoc(cls.__doc__ or "") for cls in package_classes]
    entries = ARGS_ENTRY.findall("".join(ARGS_SECTION.findall("\n".join(docstrings))))
    descriptions = dict(reversed(entries))
    args_section = "".join(f"\n    {name}: {descriptions.get(name)}" for name in option_names)
    return f"{ARGS_SECTION.sub('', docstrings[0])}\n\nArgs:{args_section}"


def _check_option_names(arguments: dict[str, object], accepted_names: list[str]) -> None:
    """Raise `TypeError` if `arguments` use another library's option name that is not in `accepted_names`.

    Also raise if they give one option under both that name and this package's name.
    """
    for external_name, name in OPTION_BY_EXTERNAL_NAME.items():
        if external_name in arguments and external_name not in accepted_names:
            hint = f" {SCORE_HINT}" if external_name == "eps" else ""
            raise TypeError(f"EarlyStopping has no {external_name}=; use {name}=.{hint}")
        # A configuration file may list every default, so None counts as not given, except for patience.
        is_given = arguments.get(name) is not None or (name == "patience" and name in arguments)
        if is_given and arguments.get(external_name) is not None:
            raise TypeError(f"{external_name} and {name} are one option; give only one of them")
