"""Conversion of jsonargparse's errors, which list every type it tried, to one-line messages."""

import difflib
import re
from collections.abc import Iterable

from echo_lightning.errors import UserError

UNKNOWN_OPTION = re.compile(
    r"Option '([^']+)' is not accepted|unrecognized arguments: (?:--)?([^=\s]+)"
)
# The class name, and the lines indented below it.
CLASS_ERROR = re.compile(
    r"^( *)(?:- )?Problem with given class_path '(?:[^']*\.)?([^']*)':((?:\n\1 .*)+)", re.MULTILINE
)
EXPECTED_TYPE = re.compile(r"Expected (?:an? )?(?:<class '(\w+)'>|typing\.Literal(\[.*?\]))")
TYPE_DESCRIPTIONS = {
    "int": "an integer",
    "float": "a number",
    "bool": "true or false",
    "str": "a string",
    "tuple": "a list, written as [a,b]",
    "list": "a list, written as [a,b]",
}


def create_argument_error(argument: str, error: Exception, settings: Iterable[str]) -> UserError:
    """Return an error that states why the parser rejected `argument`.

    Args:
        argument: A flag as `--name=value`, or a config file as `--config=PATH`.
        error: The parser's error.
        settings: The valid setting names, from which a correction is suggested.
    """
    flag, equals, value = argument.partition("=")
    text = str(error)
    is_file = flag == "--config"
    if unknown_option := UNKNOWN_OPTION.search(text):
        name = (unknown_option[1] or unknown_option[2]) if is_file else flag
        matches = difflib.get_close_matches(name.lstrip("-"), settings, n=1, cutoff=0.75)
        hint = f"did you mean --{matches[0]}?" if matches else "--print_config lists them all"
        prefix = f"{value}: " if is_file else ""
        return UserError(f"{prefix}{name} is not a setting; {hint}")
    if not equals:
        return UserError(f"{flag} needs a value")
    cause = _extract_cause(text)
    if is_file:
        key = ".".join(re.findall(r'Parser key "([^"]+)"', text))
        return UserError(f"{value}: {key}: {cause}" if key else f"{value}: {cause}")
    return UserError(f"{flag} cannot be {value!r}: {cause}")


def create_section_error(section: str, error: BaseException) -> UserError:
    """Return the UserError that caused an instantiation `error`, or else a new one."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, UserError):
            return inner
        inner = inner.__cause__ or inner.__context__
    return UserError(f"the --{section} settings are invalid: {_extract_cause(str(error))}")


def _extract_cause(text: str) -> str:
    """Return the root cause in the parser's error message `text`, as one line."""
    # If the value names a class, the errors of the union's other types are irrelevant.
    if class_error := CLASS_ERROR.search(text):
        _, class_name, details = class_error.groups()
        if "Parser key" in details:
            return _extract_cause(details)
        return f"{class_name}: {details.strip().splitlines()[0]}"
    if "Expected a dot import path" in text:
        return "no class has that name"
    descriptions = [
        TYPE_DESCRIPTIONS[type_name] if type_name else f"one of {choices}"
        for type_name, choices in EXPECTED_TYPE.findall(text)
        if type_name in TYPE_DESCRIPTIONS or choices
    ]
    if descriptions:
        return "expected " + " or ".join(dict.fromkeys(descriptions))
    return " ".join(text.rpartition("Errors:")[2].partition("Given value")[0].split()).lstrip("- ")
