#!/usr/bin/python3 -I
"""Stands before Slurm's `qsub` wrapper on the test cluster, and does what OpenPBS does where the two differ."""

import argparse
import os
import socket
import sys

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("-l", action="append", default=[])
parser.add_argument("-o", required=True)
given, rest = parser.parse_known_args()

# qsub fills in its own host, and a node copies the output there with scp unless that is "localhost" or the node.
host, _, path = given.o.rpartition(":")
if host != "localhost":
    sys.exit(f"qsub: the node would copy the output to {host or socket.gethostname()}:{path}")

# Of two values for one resource the later holds.
resources = dict(each.split("=", 1) for option in given.l for each in option.split(","))
listed = ",".join(f"{name}={value}" for name, value in resources.items())

# A job gets the node's own few variables, and none of the caller's.
env = {"PATH": "/bin:/usr/bin", **{name: os.environ[name] for name in ("HOME", "USER", "LOGNAME")}}
os.execve("/usr/bin/qsub", ["qsub", "-o", path, "-l", listed, *rest], env)
