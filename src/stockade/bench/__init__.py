"""Measures Stockade against its peers.

rows        what is measured, against which peers and bar; add a row here
peers       what the bars are set against
rivals      other sandboxes, timed where they are installed; add one here
suite       gives each row a fresh process (`worker`) and a temporary STOCKADE_HOME
report, table    the figures, and how they are shown

Each of the other modules is a kind of measurement.
"""
