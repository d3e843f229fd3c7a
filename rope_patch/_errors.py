"""The one exception users see."""


class RopePatchError(ValueError):
    """An input or set-up that cannot be repaired without a guess. The message gives the cause and the way out."""

    __module__ = "rope_patch"
