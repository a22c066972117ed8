"""Whether the tuned path knows every part of a model."""

from typing import Any

from syncline.models.families import FAMILIES


def why_general(config: Any) -> str | None:
    """What keeps a text model off the tuned path, if anything, as a clause about "it"."""
    if config.model_type not in FAMILIES:
        return f"its family, {config.model_type}, has no tuned path"
    if any(rope.get("rope_type") == "longrope" for rope in rope_settings(config)):
        return "it uses longrope"
    return None


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """Some families have them for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]
