"""The exceptions that cross packages."""


class TooFewAgentsError(RuntimeError):
    """Half of all agents or more are down. The model is as it was before the round."""


class NotCompilableError(Exception):
    """The kernels cannot run this env or policy. The message completes the words "because ..."."""


class NotCopyableError(Exception):
    """No faithful copy of this env can be made. The message completes the words "because ..."."""


class CompileError(ValueError):
    """Numba cannot compile a user's `CompiledEnv`. The message shows the line."""
