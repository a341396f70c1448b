"""Reads what a release stored, in each of its formats, and gives all of it as data.

A release's `stored/` folder was written by that release, and its `stored.json` is what it read back:
`python tests/support/stored.py tests/releases/COMMIT > tests/releases/COMMIT/stored.json`. Neither is ever made again.
The key and the password are made up, and the images' root filesystems are cut down to three files.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from stockade import AuditLog, Policy


def copy_of(release, folder):
    """Git does not keep the modes that the files of credentials need."""
    copy = Path(shutil.copytree(Path(release, "stored"), Path(folder, "stored")))
    for name in ("audit.db", "keys.json", "operators.json"):
        (copy / "home" / name).chmod(0o600)
    return copy


def stockade(copy, *arguments):
    command, env = [sys.executable, "-m", "stockade", *arguments], {**os.environ, "STOCKADE_HOME": str(copy / "home")}
    return subprocess.run(command, env=env, cwd=copy, capture_output=True, text=True, check=True).stdout


def audit_log(copy):
    log = AuditLog(copy / "home/audit.db")
    return {
        "verification": vars(log.verify()),
        "records": [record.to_dict() for record in log.records()],
        "listed": json.loads(stockade(copy, "audit", "list", "--json")),
    }


def keys(copy):
    return json.loads(stockade(copy, "keys", "list", "--json"))


def operators(copy):
    return json.loads(stockade(copy, "operators", "list", "--json"))


def policy(copy):
    loaded = Policy.load(copy / "policy.toml")
    return {"profile": loaded.profile, **loaded.to_dict()}


def server_config(copy):
    from stockade.server import config

    loaded = config.load(str(copy / "server.toml"))
    templates = {
        name: {
            "policy": each.policy.to_dict(),
            "backend": [each.backend.name, each.backend.spares, getattr(each.backend, "namespace", None)],
            "image": each.image,
            "desktop": each.desktop,
        }
        for name, each in loaded.templates.items()
    }
    return {"templates": templates, "quota": vars(loaded.quota), "key_quota": vars(loaded.key_quota)}


def batch_output(copy):
    """A line that is not understood would be refused, or its job would run again and get another."""
    stockade(copy, "batch", "jobs.jsonl", "--output", "results.jsonl", "--resume")
    return [json.loads(line) for line in (copy / "results.jsonl").read_text().splitlines()]


def image_store(copy):
    return json.loads(stockade(copy, "image", "list", "--json"))


FORMATS = (audit_log, keys, operators, policy, server_config, batch_output, image_store)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        stored = copy_of(sys.argv[1], scratch)
        print("{\n" + ",\n".join(f'"{read.__name__}": {json.dumps(read(stored))}' for read in FORMATS) + "\n}")
