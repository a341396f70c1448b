"""`stockade serve`."""

import functools
import ipaddress
import re
from typing import TYPE_CHECKING, Annotated

import typer

from stockade.cli.exits import UsageError, reporting_failures
from stockade.cli.flags import flag
from stockade.errors import require_extra

if TYPE_CHECKING:
    from stockade.server.config import Config
    from stockade.server.service import Service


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
    save_time: Annotated[
        int,
        typer.Option("--save-time", metavar="SECONDS", min=0, help="How long it then saves sandboxes; 0 saves none."),
    ] = 60,
    domain: Annotated[str | None, flag("--domain", "NAME[:PORT]", "Sandboxes' ports are at PORT-ID.NAME.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Start a sandbox of each template, report, and exit.")] = False,
) -> None:
    """Serve sandboxes to the E2B SDKs, with a console for people."""
    with reporting_failures() as printer:
        import asyncio

        for module in ("fastapi", "uvicorn", "python_multipart", "prometheus_client", "websockets", "cryptography"):
            require_extra(module, "server")
        from stockade.server import config as configuration
        from stockade.server import running
        from stockade.server.credentials import KeyStore

        if tls_key and not tls_cert:
            raise UsageError("--tls-key needs --tls-cert.")
        if domain is not None and not re.fullmatch(r"([a-z0-9-]+\.)+[a-z][a-z0-9-]*(:[0-9]{1,5})?", domain.lower()):
            raise UsageError(
                "--domain must be a name with a dot, such as sandboxes.example.org, with no `*` or https://."
            )
        load = functools.partial(configuration.load, config, backend)
        settings, keys = load(), KeyStore()
        where = running.Listening(
            host=host,
            port=port,
            certificate=tls_cert,
            private_key=tls_key,
            domain=domain and domain.lower(),
            drain=drain,
            save_time=save_time,
        )
        if check:
            running.check_certificate(where)
            keys.all()
            raise typer.Exit(0 if asyncio.run(_check(settings)) else 1)
        with running.listen(where) as listener:
            if not tls_cert and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                printer.notice("Keys and code will cross the network unencrypted. Pass --tls-cert and --tls-key.")
            asyncio.run(running.serve(load, settings, keys, listener, where, _announce))


async def _check(settings: "Config") -> bool:
    from stockade.server.readiness import fault_of

    faults = []
    for name, template in settings.templates.items():
        faults.append(fault := await fault_of(template))
        print(f"{name}: {f'cannot start. {fault}' if fault else 'starts'}", flush=True)
    return not any(faults)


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
        f"Stockade is serving at {service.url}, with the templates: {', '.join(service.registry.config.templates)}",
        "",
        f"  export E2B_API_URL={service.url}",
        f"  export E2B_SANDBOX_URL={service.url}",
        f"  export E2B_VOLUME_API_URL={service.url}",
        f"  export E2B_API_KEY={key}",
        "",
        *service.banner,
    ]
    print("\n".join(lines), flush=True)
