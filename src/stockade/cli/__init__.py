"""The `stockade` command.

Each command has a module, which `app` lists. A command's help and its usage errors import that module, so it imports
asyncio, the sandbox and Rich only inside its functions. The shared modules:

flags       the flags that several commands have
printing    stdout and stderr, made safe for a terminal
exits       exit statuses, and the line that explains one
listing     code, laid out for a person to judge
launch      the sandbox that the flags describe, with its uploads    (these three load the sandbox)
prompt      the approval question on the terminal
saving      figures and changed files, for --output
"""


def main() -> None:
    from stockade.cli.app import app

    app(prog_name="stockade")
