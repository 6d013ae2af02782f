"""Settings shared by the `engine simulate` commands."""

from typing import Any

import msgspec

from engine.workspace.workspace import Workspace

MAX_FRAMES = 1_000_000


def build_settings(command: str, seed: int, **options: Any) -> dict[str, Any]:
    specified = {key: value for key, value in options.items() if value is not None and value != {}}
    settings: dict[str, Any] = msgspec.to_builtins(
        {"command": command, "seed": seed, **specified}, enc_hook=str
    )
    return settings


def has_lumpi_rig(workspace: Workspace) -> bool:
    return workspace.track.name == "lumpi" or workspace.track.simulated
