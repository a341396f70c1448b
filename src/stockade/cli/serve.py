"""`stockade serve`."""

import ipaddress
from typing import TYPE_CHECKING, Annotated

import typer

from stockade.cli.exits import UsageError, reporting_failures
from stockade.cli.flags import flag
from stockade.errors import require_extra

if TYPE_CHECKING:
    from stockade.server.registry import Service


def serve(
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="0 takes any free one.")] = 8900,
    config: Annotated[str | None, flag("--config", "FILE", "A TOML file of templates, backends and quotas.")] = None,
    backend: Annotated[str | None, flag("--backend", "NAME", "For the templates that name none.")] = None,
    tls_cert: Annotated[str | None, flag("--tls-cert", "FILE", "A PEM certificate chain.")] = None,
    tls_key: Annotated[str | None, flag("--tls-key", "FILE", "Its private key.")] = None,
    drain: Annotated[
        int, typer.Option("--drain", metavar="SECONDS", min=0, help="How long running calls get after SIGTERM.")
    ] = 20,
) -> None:
    """Serve sandboxes to the E2B SDKs, with a console for people."""
    with reporting_failures() as printer:
        import asyncio

        for module in ("fastapi", "uvicorn", "python_multipart", "prometheus_client", "websockets"):
            require_extra(module, "server")
        from stockade.server import config as configuration
        from stockade.server import running
        from stockade.server.credentials import KeyStore

        if tls_key and not tls_cert:
            raise UsageError("--tls-key needs --tls-cert.")
        settings, keys = configuration.load(config, backend), KeyStore()
        where = running.Listening(host=host, port=port, certificate=tls_cert, private_key=tls_key, drain=drain)
        with running.listen(where) as listener:
            if not tls_cert and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                printer.notice("Keys and code will cross the network unencrypted. Pass --tls-cert and --tls-key.")
            asyncio.run(running.serve(settings, keys, listener, where, _announce))


def _announce(service: "Service") -> None:
    """The first key is made only now, so that a start that fails cannot lose it."""
    from stockade.server.credentials import ENVIRONMENT, VARIABLE

    if secret := service.keys.ensure_one():
        key = f"{secret}  # shown only this once"
    elif service.keys.get(ENVIRONMENT):
        key = f'"${VARIABLE}"'
    else:
        key = "YOUR_KEY  # `stockade keys add NAME` makes another"
    lines = [
        f"Stockade is serving at {service.url}, with the templates: {', '.join(service.config.templates)}",
        "",
        f"  export E2B_API_URL={service.url}",
        f"  export E2B_SANDBOX_URL={service.url}",
        f"  export E2B_API_KEY={key}",
        "",
        *service.banner,
    ]
    print("\n".join(lines), flush=True)
