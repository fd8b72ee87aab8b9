"""A shorter way to the routes that jobs call. `benchmarks/shortcut.py` measures what it saves."""

from fastapi import APIRouter
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from nccl_tuner_service.api.errors import REFUSALS, refusal
from nccl_tuner_service.api.intake import read_body


class Shortcut:
    """Calls a router's endpoints, which take only `body`, without FastAPI's middleware and dependency solver.

    Those cost more than a decision does. The router is still part of the application, which documents it.
    """

    def __init__(self, app: ASGIApp, router: APIRouter) -> None:
        self._app = app
        self._endpoints = {route.path: route.endpoint for route in router.routes if isinstance(route, APIRoute)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = self._endpoints.get(scope["path"]) if scope.get("method") == "POST" else None
        if endpoint is None:
            await self._app(scope, receive, send)
            return
        model = endpoint.__annotations__["body"]
        try:
            body = _validate(model, await read_body(scope, receive))
            response = await endpoint(body)
        except REFUSALS as error:
            response = refusal(error)
        await response(scope, receive, send)


def _validate(model: type[BaseModel], body: bytes) -> BaseModel:
    """Fails as FastAPI would, so that both ways refuse alike."""
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        problems = error.errors(include_input=False, include_url=False)
        in_body = [problem | {"loc": ("body", *problem["loc"])} for problem in problems]
        raise RequestValidationError(in_body) from None
