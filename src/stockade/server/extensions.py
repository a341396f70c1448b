"""What the server has beside the API."""

from fastapi import FastAPI

from stockade.server.service import Service


def install(app: FastAPI, service: Service) -> None:
    """Called once, after the API's routes are in place and before the server listens."""
