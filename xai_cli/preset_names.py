"""The grammar of LRP preset names, `[blockwise-][decaying-]FAMILY[-GAMMA]`. It imports no torch."""

import re
from typing import NamedTuple

CP_LRP = "cp-lrp"
ATTN_LRP = "attn-lrp"
GAMMA_BOX = "gamma-box"
RESIDUAL_GAMMA_BOX = "residual-gamma-box"
EPSILON_GAMMA_BOX = "epsilon-gamma-box"
PRESET_FAMILIES = (GAMMA_BOX, RESIDUAL_GAMMA_BOX, CP_LRP, ATTN_LRP, EPSILON_GAMMA_BOX)
# Early layers need a large γ against noise, and late ones a small γ to keep the evidence against a label.
GAMMA_DECAY = 36
_PRESET_NAME = re.compile(rf"(blockwise-)?(decaying-)?({'|'.join(PRESET_FAMILIES)})(?:-(\d+(?:\.\d+)?))?")


class PresetName(NamedTuple):
    """The parts of a name. `gamma` is the number as it was written, or None if there is none."""

    is_blockwise: bool
    is_decaying: bool
    family: str
    gamma: str | None


def parse_preset_name(name: str) -> PresetName | None:
    """Return the parts of a name such as "blockwise-cp-lrp-0.05", or None if it names no preset."""
    match = _PRESET_NAME.fullmatch(name)
    return PresetName(bool(match[1]), bool(match[2]), match[3], match[4]) if match else None
