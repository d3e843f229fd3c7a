"""The package's only public exception."""


class RopePatchError(ValueError):
    """An input or setting that cannot be fixed without guessing. The message gives the cause and what to do."""

    __module__ = "rope_patch"
