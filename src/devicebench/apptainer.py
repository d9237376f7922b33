"""Finding Apptainer, and how it may run here."""

import os
import shutil
import ssl
from pathlib import Path

from devicebench.errors import UserError
from devicebench.files import read_optional

CAP_SYS_RESOURCE = 24
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
"""The host's values pass into a container, where their paths name other files."""


def program() -> str:
    if found := shutil.which("apptainer") or shutil.which("singularity"):
        return found
    raise UserError("container mode needs Apptainer, which is not on the PATH. Install it, or drop --use-singularity.")


def host_certificates(preferred: str | None = None) -> Path | None:
    """The host's bundle, which a container needs behind a proxy that signs with its own."""
    bundle = preferred or os.environ.get("SSL_CERT_FILE") or ssl.get_default_verify_paths().cafile
    return Path(bundle) if bundle and Path(bundle).is_file() else None


def is_confined_root() -> bool:
    """Root without its usual capabilities, as inside another container, needs Apptainer's unprivileged modes."""
    for line in read_optional(Path("/proc/self/status")).splitlines():
        if line.startswith("CapEff:"):
            return os.geteuid() == 0 and not int(line.split()[1], 16) >> CAP_SYS_RESOURCE & 1
    return False
