"""What a sandbox may have and do."""

from stockade.policy.model import Policy
from stockade.policy.mounts import Mount
from stockade.policy.secrets import Secret

__all__ = ["Mount", "Policy", "Secret"]
