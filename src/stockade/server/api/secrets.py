"""A key's secrets. No route gives a value back: it leaves only in a header that `network.rules` sets."""

from datetime import UTC, datetime
from secrets import token_hex
from typing import Annotated

from fastapi import Depends, Query, Response
from pydantic import Field

from stockade.gate.approval import POLICY
from stockade.policy import secrets
from stockade.sandbox import arguments
from stockade.sandbox.served import record_apart
from stockade.server.api import access
from stockade.server.api.access import CamelModel, Paging, TheKey, TheService
from stockade.server.credentials import Key
from stockade.server.problems import Problem
from stockade.server.stores.vault import SecretRecord

routes = access.router("secrets", "/secrets")
_PREFIX = "sec_"  # of an id


class SecretUpdate(CamelModel):
    value: Annotated[str, Field(repr=False)]
    metadata: dict[str, str] | None = None

    def checked(self) -> str:
        arguments.metadata(self.metadata)
        try:
            return secrets.checked(self.value)
        except ValueError as error:
            raise Problem(400, f"A secret goes into a header, so {error}.") from None


class NewSecret(SecretUpdate):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,128}$")]
    randomized_placeholder: bool = False


class SecretInfo(CamelModel):
    secret_id: Annotated[str, Field(alias="secretID")]
    name: str
    current_version: int
    metadata: dict[str, str]
    created_at: datetime
    updated_at: datetime
    randomized_placeholder: bool
    placeholder: str | None

    @classmethod
    def of(cls, secret: SecretRecord, with_placeholder: bool = True) -> "SecretInfo":
        return cls(
            secret_id=_PREFIX + secret.id,
            name=secret.name,
            current_version=secret.edition,
            metadata=secret.metadata,
            created_at=secret.created_at,
            updated_at=secret.updated_at,
            randomized_placeholder=secret.reference != secret.name,
            placeholder=secret.placeholder if with_placeholder else None,
        )


async def _named(name: str, key: TheKey, service: TheService) -> SecretRecord:
    for each in service.store.vault.shelf.of(key.id):
        if name.lower() in (each.name, _PREFIX + each.id):
            return each
    raise Problem(404, f"The secret {name[:128]!r} was not found.")


Named = Annotated[SecretRecord, Depends(_named)]


@routes.post("", status_code=201)
async def create(asked: NewSecret, key: TheKey, service: TheService) -> SecretInfo:
    vault, name, value, now = service.store.vault, asked.name.lower(), asked.checked(), datetime.now(UTC)
    if name.startswith(_PREFIX):
        raise Problem(400, f"A secret's name cannot start with {_PREFIX}, as ids do.")
    reference = f"v2.{token_hex(16)}" if asked.randomized_placeholder else name
    secret = SecretRecord(
        key_id=key.id, name=name, reference=reference, metadata=asked.metadata or {}, created_at=now, updated_at=now
    )
    await _record("make", secret, key)
    service.store.require_room(key.id, service.registry.config)
    if any(each.name == name for each in vault.shelf.of(key.id)):
        raise Problem(409, f"There is a secret named {name} already. Secret.update() gives it a new value.")
    secret.sealed = vault.seal(value, secret)
    await vault.shelf.put_for_good(secret)
    return SecretInfo.of(secret)


@routes.get("")
async def list_secrets(key: TheKey, service: TheService, response: Response, paging: Paging) -> list[SecretInfo]:
    return list(map(SecretInfo.of, paging.page_of(service.store.vault.shelf.of(key.id), response)))


@routes.get("/{name}", response_model_exclude_none=True)
async def describe(
    secret: Named, with_placeholder: Annotated[bool, Query(alias="includePlaceholder")] = True
) -> SecretInfo:
    return SecretInfo.of(secret, with_placeholder)


@routes.post("/{name}", response_model_exclude_none=True)
async def update(asked: SecretUpdate, secret: Named, key: TheKey, service: TheService) -> SecretInfo:
    """Running sandboxes send the new value from their next request on."""
    vault, value = service.store.vault, asked.checked()
    await _record("change", secret, key)
    await _named(_PREFIX + secret.id, key, service)  # it may have been deleted meanwhile
    secret.sealed, secret.edition, secret.updated_at = vault.seal(value, secret), secret.edition + 1, datetime.now(UTC)
    secret.metadata = secret.metadata if asked.metadata is None else asked.metadata
    await vault.shelf.put_for_good(secret)
    return SecretInfo.of(secret, with_placeholder=False)


@routes.delete("/{name}", status_code=204)
async def delete(secret: Named, key: TheKey, service: TheService) -> None:
    await _record("delete", secret, key)
    service.store.vault.shelf.remove(secret)


async def _record(verb: str, secret: SecretRecord, key: Key) -> None:
    await record_apart(_PREFIX + secret.id, None, f"{verb} the secret {secret.name} of the key {key.name}", POLICY)
