"""attnkern as an attention backend of vLLM: `vllm serve MODEL --attention-backend ATTNKERN`."""

from typing import Any

__all__ = ["NAME", "register"]

NAME = "ATTNKERN"


def register() -> Any:
    """Adds the name to vLLM's `AttentionBackendEnum`, and returns that member. vLLM calls this in each process.

    The backend is not imported until it is selected, and vLLM never selects it unasked.
    """
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not hasattr(AttentionBackendEnum, "register"):
        # An older release takes no new names, and would not start if a plugin raised.
        return None
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.backend.Backend")
        # A spawned engine unpickles its config before it loads plugins, and would not know the member.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]
