"""`stockade mcp`."""

from typing import Annotated

from stockade.cli import exits
from stockade.cli.flags import flag, with_options
from stockade.cli.options import LaunchOptions


@with_options(LaunchOptions)
def mcp(
    options: LaunchOptions,
    tool: Annotated[list[str] | None, flag("--tool", "NAME", "Offer only this tool. Repeatable.")] = None,
    desktop: Annotated[
        bool, flag("--desktop", None, "Give each sandbox a screen, a browser and tools for them.")
    ] = False,
    size: Annotated[str | None, flag("--size", "WIDTHxHEIGHT", "With --desktop: the screen (1280x800).")] = None,
    watch: Annotated[bool, flag("--watch", None, "With --desktop: print each one's live URL on stderr.")] = False,
    http: Annotated[bool, flag("--http", None, "Serve streamable HTTP instead of stdio. Needs a token.")] = False,
    host: Annotated[str | None, flag("--host", "ADDRESS", "With --http: where to listen (127.0.0.1).")] = None,
    port: Annotated[int | None, flag("--port", "NUMBER", "With --http: the port (8765); 0 takes a free one.")] = None,
    token_file: Annotated[
        str | None, flag("--token-file", "FILE", "With --http: holds the token, instead of STOCKADE_MCP_TOKEN.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, flag("--allow-host", "NAME", "With --http: a name that clients reach it by. Repeatable.")
    ] = None,
    max_clients: Annotated[
        int | None, flag("--max-clients", "NUMBER", "With --http: how many may have a sandbox at once (16).")
    ] = None,
    idle_timeout: Annotated[
        float | None, flag("--idle-timeout", "SECONDS", "With --http: close a sandbox that has no calls (1800).")
    ] = None,
) -> None:
    """Offer sandboxes to an MCP host, one for each client.

    The flags set the policy, which the tools' descriptions state and no call can change. Approval is asked of the
    host's user; where the host cannot ask, what needs approval is refused.
    """
    with exits.reporting_failures() as printer:
        from stockade.errors import require_extra

        require_extra("mcp", "mcp")
        require_extra("mcp_types", "mcp")  # it came with version 2 of the SDK

        import asyncio
        import logging

        from stockade.cli import mcp_desktop, mcp_http
        from stockade.cli.mcp_offer import make_offer

        logging.basicConfig(format="stockade: %(message)s", level=logging.WARNING)
        settings = mcp_http.Settings(host, port, token_file, allow_host, max_clients, idle_timeout)
        screen = mcp_desktop.read_flags(desktop, size, watch)
        if http:
            mcp_http.serve(make_offer(options, tool, printer, screen), settings, printer)
        else:
            from stockade.mcp_server import server

            settings.require_none()
            asyncio.run(server.serve_stdio(make_offer(options, tool, printer, screen)))
