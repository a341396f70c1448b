"""Measures Stockade against its peers.

suite        runs each row in a fresh process with a temporary STOCKADE_HOME, and shows the table
rows         what is measured, and against which bar; add a row here
workloads, memory, service, snapshots    the rows' measurements
speed        how two contenders are timed fairly
work         the programs that are timed, and the peers that run them; add a peer here
report       the figures, as `--json` prints them
"""
