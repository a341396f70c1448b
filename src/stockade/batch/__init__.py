"""Many scripts, each in a sandbox of its own.

jobs       a job, its result, and how one job is run and judged
cells      a script run as a cell, among a snapshot's variables
running    `run_many` and `run_many_async`, and the queue of jobs under way
files      the JSON Lines files of `stockade batch`, and the ids seen in them
"""
