"""The `stockade` command.

Every start imports the modules that declare commands, so those import the sandbox and Rich only once a command runs.
"""


def main() -> None:
    from stockade.cli.app import app

    app(prog_name="stockade")
