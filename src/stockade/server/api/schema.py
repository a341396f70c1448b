"""What the routes' models and their part of the OpenAPI document have in common."""

from typing import Any

from fastapi import APIRouter, FastAPI
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from stockade.server.api.access import FileRoute, KeyRoute, SandboxRoute

_SCHEMES = {
    "apiKey": ("header", "X-API-Key"),
    "sandboxId": ("header", "E2b-Sandbox-Id"),
    "accessToken": ("header", "X-Access-Token"),
    "signature": ("query", "signature"),
}
_BY_TOKEN: dict[str, list[str]] = {"sandboxId": [], "accessToken": []}
_SECURITY: dict[str, list[dict[str, list[str]]]] = {
    "sandboxes": [{"apiKey": []}],
    "commands": [_BY_TOKEN],
    "filesystem": [_BY_TOKEN],
    "interpreter": [_BY_TOKEN],
    "transfers": [_BY_TOKEN, {"signature": []}],
}


class Model(BaseModel):
    # A limit on strings also makes pydantic refuse one that is not valid Unicode.
    model_config = ConfigDict(str_max_length=16 << 20, strict=True)


class CamelModel(Model):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Empty(Model):
    pass


class Error(Model):
    code: int | str  # the HTTP status; for an RPC, the Connect protocol's word for it
    message: str


def router(tag: str, prefix: str = "") -> APIRouter:
    guard = {"sandboxes": KeyRoute, "transfers": FileRoute}.get(tag, SandboxRoute)
    failure = {"model": Error, "description": "The message names the cause."}
    return APIRouter(prefix=prefix, tags=[tag], route_class=guard, responses={"default": failure})


def describe_security(app: FastAPI) -> None:
    """FastAPI knows only of credentials that a dependency reads, which would be after the body."""
    generate = app.openapi

    def document() -> dict[str, Any]:
        whole = generate()
        schemes = whole.setdefault("components", {}).setdefault("securitySchemes", {})
        schemes |= {key: {"type": "apiKey", "in": place, "name": name} for key, (place, name) in _SCHEMES.items()}
        for operation in (each for path in whole["paths"].values() for each in path.values()):
            if security := _SECURITY.get(operation.get("tags", [""])[0]):
                operation["security"] = security
        return whole

    app.openapi = document  # type: ignore[method-assign]
