"""Starting jobs as forks of a process that has imported torch and computed nothing. Never imports torch itself."""

from devicebench.launcher.runner import RunScript, script_runner
from devicebench.launcher.servers import serving

__all__ = ["RunScript", "script_runner", "serving"]
