"""Writes api.md from the public docstrings: `python docs/api_reference.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import blocktensor
from blocktensor import distributed, spmd, train

PAGE = Path(__file__).with_name("api.md")
PREFIXES = {blocktensor: "bt", distributed: "btd", spmd: "spmd", train: "train"}
WIDTH = 100
NOT_FOR_USERS = ("_", "fsdp_")  # FSDP2 finds its hooks by names that look public
INTRODUCTION = """\
# API reference

<!-- Do not edit: `python docs/api_reference.py` writes this page from the docstrings. -->

This page lists every public name. Any other name may change between releases. It assumes these imports:

```python
import blocktensor as bt
from blocktensor import distributed as btd
from blocktensor import spmd, train
```"""


def public_names(module: ModuleType) -> list[str]:
    lazy = blocktensor._LAZY if module is blocktensor else []
    return sorted([*module.__all__, *lazy], key=str.lower)


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties that a class defines, without those that only implement a base class's."""
    for name, member in vars(cls).items():
        is_inherited = cls is not blocktensor.BlockTensor and any(hasattr(base, name) for base in cls.__bases__)
        is_code = isinstance(member, property) or inspect.isroutine(member)
        if is_code and not is_inherited and not name.startswith(NOT_FOR_USERS):
            yield name, getattr(cls, name)


def type_name(annotation: Any) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"(?:\w+\.)+(?!dtype\b|device\b)(\w+)", r"\1", text)


def signature(name: str, function: Any) -> str:
    described, parameters, has_star = inspect.signature(function), [], False
    for each in described.parameters.values():
        if each.name == "self":
            continue
        if each.kind is each.KEYWORD_ONLY and not has_star:
            parameters.append("*")
        has_star |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f" = {each.default!r}".replace("<factory>", "{}")
        parameters.append(f"{stars}{each.name}: {type_name(each.annotation)}{default}".replace("'", '"'))
    # The annotation of a `contextmanager` is that of the generator inside it.
    has_result = not inspect.isclass(function) and not inspect.isgeneratorfunction(inspect.unwrap(function))
    result = f" -> {type_name(described.return_annotation)}" if has_result else ""
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) > WIDTH:
        line = "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){result}"])
    return f"```pyi\n{line}\n```"


def prose(name: str, documented: Any) -> str:
    """A docstring as Markdown. Its `Args` or `Attributes` become a list, and the pages that it names become links."""
    if not documented.__doc__:
        raise ValueError(f"{name} has no docstring; write one")
    paragraphs = []
    for paragraph in inspect.cleandoc(documented.__doc__).split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:"):
            items = (item.split(": ", 1) for item in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            paragraphs.append("\n".join(f"- `{key}`: {' '.join(text.split())}" for key, text in items))
        elif title == "Returns:":
            paragraphs.append(f"**Returns:** {' '.join(body.split())}")
        else:
            paragraphs.append(paragraph)
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", "\n\n".join(paragraphs))


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    has_no_call = value is blocktensor.BlockTensor or (inspect.isclass(value) and issubclass(value, Warning))
    if not has_no_call:
        yield signature(name, value)
    yield prose(name, value)
    for attribute, member in members(value) if inspect.isclass(value) else ():
        yield f"#### `{value.__name__}.{attribute}`"
        if not isinstance(member, property):
            yield signature(attribute, member)
        yield prose(f"{name}.{attribute}", member)


def page() -> str:
    parts = [INTRODUCTION]
    for module, prefix in PREFIXES.items():
        names = public_names(module)
        index = ", ".join(f"[`{name}`](#{prefix}{name.lower()})" for name in names)
        parts += [f"## `{module.__name__}`", prose(module.__name__, module), textwrap.fill(index, 120)]
        for name in names:
            parts += entry(f"{prefix}.{name}", getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
