"""Recognises paths that hold secrets or control the system, and URLs."""

import posixpath
import re

_SYSTEM_PATHS = (
    r"/etc/(?:g?shadow|passwd|sudoers|ssh|ssl/private|cron|ld\.so\.preload|sha\w*[*?])",
    r"/proc/[^/]+/(?:environ|mem|root)\b",
    r"/proc/(?:kcore|sysrq-trigger|sys/kernel/core_pattern)",
    r"(?:/var)?/run/secrets",
    r"/dev/(?:k?mem|[shv]d[a-z]\d*|nvme\d\w*)$",
    r"/root(?:/|$)",
)
_NAMES_ANYWHERE = (
    r"\.(?:ssh|aws|azure|gnupg|kube|netrc|pgpass|pypirc|npmrc|git-credentials|vault-token|bash_history)",
    r"\.env(?:\.(?!example|sample|template|dist)[\w.*]+|\*)?$",
    r"\.docker/config\.json|\.config/(?:gcloud|gh)",
    r"id_(?:rsa|dsa|ecdsa|ed25519)",
    r"(?:docker|containerd|podman)\.sock",
)
_SENSITIVE = re.compile(
    rf"(?:^|[=@:}}]|\.\.)(?:{'|'.join(_SYSTEM_PATHS)})|(?:^|[/=@:])(?:{'|'.join(_NAMES_ANYWHERE)})(?:/|$)"
)
_URL = re.compile(r"(?:https?|s?ftps?|s3a?|gc?s|az|abfss?|hdfs|hf|wss?|git|ssh|rsync)://", re.IGNORECASE)
_LONGEST_PATH = 1024


def is_sensitive(text: str) -> bool:
    """Text with a space in it is taken for prose."""
    if not 4 <= len(text) <= _LONGEST_PATH or " " in text or "\n" in text or is_url(text):
        return False
    return bool(_SENSITIVE.search(posixpath.normpath(text.replace("//", "/")) if "/" in text else text))


def is_url(text: str) -> bool:
    return bool(_URL.match(text))
