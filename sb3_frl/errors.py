"""The exceptions that cross packages."""


class TooFewAgentsError(RuntimeError):
    """Half of all agents or more are down. The model is as it was before the round."""


class AgentError(RuntimeError):
    """One agent's env or learner failed. `cause` completes the words "Agent 3 ...", as in "raised OSError: ..."."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class NotCompilableError(Exception):
    """The kernels cannot run this env or policy. The message completes the words "because ..."."""


class NotCopyableError(Exception):
    """No faithful copy of this env can be made. The message completes the words "because ..."."""


class CompileError(ValueError):
    """Numba cannot compile a user's `CompiledEnv`. The message shows the line."""
