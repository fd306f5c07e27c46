"""Child processes, for work that may crash or hang."""

from xlapy.child.supervisor import (
    Child,
    ChildError,
    HungError,
    IdleWorkers,
    describe_exit,
    run_tool,
)

__all__ = ["Child", "ChildError", "HungError", "IdleWorkers", "describe_exit", "run_tool"]
