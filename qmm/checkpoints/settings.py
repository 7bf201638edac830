"""A checkpoint's quantization config: where it is found, and its values whatever their letter case."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from qmm.checkpoints.documents import brief, read_json
from qmm.errors import UnsupportedError, one_of

CONFIG_FILE = "config.json"
# Each tool's own file, and the quant_method that it implies.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
}
# transformers gives random weights for a quant_method that it does not know, but stops at an unknown fusion. So the
# config of a model that qmm quantized asks for this one, and qmm's quantizer withdraws the request.
GUARD_KEY, GUARD = "fusion_config", "qmm. This model is quantized: import qmm.transformers before loading it"
_KIND_NAMES = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}
T = TypeVar("T")


class Settings:
    """A JSON object, in which null is the same as absent. A tuple of keys lists the names that one setting has had."""

    def __init__(self, values: dict[str, Any], file: Path) -> None:
        self.file = file
        self.wants_activations = True  # If not, a reader passes over whatever concerns them.
        self._entries: dict[str, list[Any]] = {}
        self._fallback: Settings | None = None
        for key, value in values.items():
            if value is not None:
                self._entries.setdefault(key.lower(), []).append(value)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def fall_back_on(self, other: "Settings") -> None:
        self._fallback = other

    def _find(self, keys: str | tuple[str, ...]) -> tuple[str, Any, Path]:
        """The key, its value or None, and the file to blame."""
        names = (keys,) if isinstance(keys, str) else keys
        for key in names:
            if key in self._entries:
                value, *others = self._entries[key]
                if any(other != value for other in others):
                    raise ValueError(f"{self.file} gives {key} two values, in different letter cases")
                return key, value, self.file
        if self._fallback is not None and (found := self._fallback._find(keys))[1] is not None:
            return found
        return names[0], None, self.file

    def has(self, key: str, kind: type = object) -> bool:
        """Whether the value is there, is not empty, and is of that `kind`."""
        return bool(value := self._find(key)[1]) and isinstance(value, kind)

    def get(self, keys: str | tuple[str, ...], kind: type[T]) -> T | None:
        key, value, file = self._find(keys)
        if value is None or type(value) is kind:
            return value
        raise ValueError(f"{file}: {key} must be {_KIND_NAMES[kind]}, got {brief(value)}")

    def choice(self, keys: str | tuple[str, ...], choices: Collection[T], default: T | None = None) -> T:
        """One of `choices`, whose strings are in lower case. Without a default it must be there."""
        key, value, file = self._find(keys)
        if value is None:
            if default is None:
                raise ValueError(f"{file} lacks {key}, which must be {one_of(choices)}")
            return default
        for choice in choices:
            if type(value) is type(choice) and choice == (value.lower() if isinstance(value, str) else value):
                return choice
        raise UnsupportedError(f"{file}: {key} must be {one_of(choices)} for qmm to read it, got {brief(value)}")

    def strings(self, keys: str | tuple[str, ...]) -> list[str]:
        key, value, file = self._find(keys)
        values = [] if value is None else [value] if isinstance(value, str) else value
        if not isinstance(values, list) or not all(isinstance(entry, str) for entry in values):
            raise ValueError(f"{file}: {key} must be a list of strings, got {brief(value)}")
        return values

    def section(self, keys: str | tuple[str, ...]) -> "Settings":
        """A nested object, which is empty if it is absent."""
        return Settings(self.get(keys, dict) or {}, self._find(keys)[2])

    def sections(self, key: str) -> dict[str, "Settings"]:
        """The objects in a nested object, whose own keys are names or patterns and keep their case."""
        file = self._find(key)[2]
        return {name: _as_section(key, value, file) for name, value in (self.get(key, dict) or {}).items()}

    def listed_sections(self, key: str) -> list["Settings"]:
        return [_as_section(key, value, self._find(key)[2]) for value in self.get(key, list) or []]


def _as_section(key: str, value: object, file: Path) -> Settings:
    if not isinstance(value, dict | None):
        raise ValueError(f"{file}: each entry of {key} must be an object, got {brief(value)}")
    return Settings(value or {}, file)


def guarded(fusions: object, wanted: bool) -> dict[str, Any]:
    """A config's value for `GUARD_KEY`, with or without the guard."""
    others = {name: value for name, value in fusions.items() if name != GUARD} if isinstance(fusions, dict) else {}
    return others | {GUARD: True} if wanted else others


def with_guard(config: dict[str, Any], wanted: bool) -> dict[str, Any]:
    """The contents of a config.json, with or without the guard."""
    fusions, text = guarded(config.get(GUARD_KEY), wanted), config.get("text_config")
    config = {key: value for key, value in config.items() if key != GUARD_KEY} | (
        {GUARD_KEY: fusions} if fusions else {}
    )
    return config | {"text_config": with_guard(text, wanted)} if isinstance(text, dict) else config


def find_settings(folder: Path) -> tuple[Settings, str | None] | None:
    """config.json's settings with their gaps filled from the side file, and the method that their place implies."""
    main = _read(folder / CONFIG_FILE)
    keys = ("quantization_config", "compression_config")
    settings = _unwrapped(main.section(keys) or main.section("text_config").section(keys))
    named = settings.get("quant_method", str)
    for name, method in SIDE_FILES.items():
        if named is not None and method is not None and not named.lower().startswith(method):
            continue  # left behind by another tool
        if side := _unwrapped(_read(folder / name)):
            settings.fall_back_on(side)
            return settings or side, method
    return (settings, "modelopt" if settings.get("quant_algo", str) else None) if settings else None


def _read(file: Path) -> Settings:
    return Settings(read_json(file) if file.is_symlink() or file.exists() else {}, file)


def _unwrapped(settings: Settings) -> Settings:
    """ModelOpt's own form keeps everything one level down."""
    return settings.section("quantization") or settings
