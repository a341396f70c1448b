"""Cells in other languages. A fork of Python takes the supervisor's orders, and passes them to a Jupyter kernel."""
