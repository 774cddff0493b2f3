"""Serve a quantized pipeline at OpenAI's `POST /v1/images/generations`.

  pip install fastapi uvicorn
  python examples/server.py black-forest-labs/FLUX.2-dev --quantization fp8

  client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
  client.images.generate(prompt="a fox in snow", size="1024x1024").data[0].b64_json

There is no authentication: put a proxy in front before binding to anything but loopback.
"""

import asyncio
import base64
import contextlib
import io
import re
import secrets
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import torch
import uvicorn
from diffusers import DiffusionPipeline
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException

from diffusers_omni_quant.cli import options as flags
from diffusers_omni_quant.cli.model import resolve_model
from diffusers_omni_quant.pipeline.opening import checked_pipeline
from diffusers_omni_quant.pipeline.running import SEED_LIMIT, check_draws, draw

MAX_BODY_BYTES = 64 * 1024
MAX_PROMPT_CHARACTERS = 4000
MAX_PICTURES, MAX_STEPS, MAX_GUIDANCE = 4, 200, 50
CALL_FIELDS = {"negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale"}
# Most pipelines would quietly round any other size down.
SIZE_STEP, MIN_SIDE = 16, 64


class Generation(BaseModel):
    """OpenAI's fields that a diffusers pipeline can honour, and a few more. Any other is refused, not ignored."""

    model_config = ConfigDict(extra="forbid", strict=True)

    prompt: str = Field(pattern=r"\S", max_length=MAX_PROMPT_CHARACTERS)
    n: int | None = Field(None, ge=1, le=MAX_PICTURES)
    size: str | None = None
    response_format: Literal["b64_json"] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    seed: int | None = Field(None, ge=0, lt=SEED_LIMIT)
    output_compression: int | None = Field(None, ge=0, le=100)
    # As vLLM-Omni's and SGLang's clients send them.
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    guidance_scale: float | None = Field(None, ge=0, le=MAX_GUIDANCE)
    true_cfg_scale: float | None = Field(None, ge=0, le=MAX_GUIDANCE)
    quality: Literal["auto"] | None = None
    stream: Literal[False] | None = None
    model: str | None = None  # Clients send these two by habit; there is one model, and no accounts.
    user: str | None = None


class Refusal(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(status, message)
        self.param = param


async def explain(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    kind = {429: "rate_limit_error", 503: "server_error"}.get(error.status_code, "invalid_request_error")
    body = {"message": error.detail, "type": kind, "param": getattr(error, "param", None), "code": None}
    return JSONResponse({"error": body}, error.status_code, error.headers)


async def read_generation(request: Request) -> Generation:
    # Any web page can make a browser post plain text to loopback, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send the request with Content-Type: application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(413, f"The request is larger than {MAX_BODY_BYTES} bytes.")
    try:
        return Generation.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"])) or None
        reason = "Must not be blank" if problem["type"] == "string_pattern_mismatch" else problem["msg"]
        raise Refusal(400, f"{param or 'body'}: {reason}.", param) from None


def read_size(size: str | None, max_side: int) -> dict[str, int]:
    if size is None or size == "auto":
        return {}
    match = re.fullmatch(r"([0-9]{1,5})x([0-9]{1,5})", size)
    sides = [int(side) for side in match.groups()] if match else []
    if not sides or any(side % SIZE_STEP or not MIN_SIDE <= side <= max_side for side in sides):
        rule = f"WIDTHxHEIGHT, each a multiple of {SIZE_STEP} from {MIN_SIDE} to {max_side}"
        raise Refusal(400, f"size: Must be {rule}.", "size")
    return {"width": sides[0], "height": sides[1]}


def render(pipe: DiffusionPipeline, generation: Generation, settings: dict[str, Any]) -> list[dict[str, Any]]:
    first_seed = secrets.randbits(32) if generation.seed is None else generation.seed
    pictures = []
    for seed in range(first_seed, first_seed + (generation.n or 1)):
        file = io.BytesIO()
        picture = draw(pipe, generation.prompt, seed, settings).convert("RGB")
        quality = {} if generation.output_compression is None else {"quality": generation.output_compression}
        picture.save(file, generation.output_format or "png", **quality)
        pictures.append({"b64_json": base64.b64encode(file.getvalue()).decode(), "seed": seed})
    return pictures


@contextlib.asynccontextmanager
async def in_turn(turn: asyncio.Lock, request: Request) -> AsyncIterator[None]:
    """Once the body is read, the next message can only be that the client has left."""
    waiting, leaving = asyncio.ensure_future(turn.acquire()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((waiting, leaving), return_when=asyncio.FIRST_COMPLETED)
        if leaving.done():
            raise Refusal(408, "The client left while it waited.")
        yield
    finally:
        leaving.cancel()
        if not waiting.cancel():
            turn.release()


def create_app(pipe: DiffusionPipeline, options: Namespace) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: explain})
    # A pipeline keeps state while it runs, so one thread owns it; the lock lets requests in by order of arrival.
    worker, turn = ThreadPoolExecutor(max_workers=1), asyncio.Lock()
    places, started = asyncio.Semaphore(1 + options.max_queue), int(time.time())
    defaults = flags.settings(options)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": Path(options.model).name, "object": "model", "created": started, "owned_by": "user"}
        return {"object": "list", "data": [model]}

    @app.post("/v1/images/generations")
    async def generate(request: Request) -> dict[str, Any]:
        generation = await read_generation(request)
        settings = defaults | read_size(generation.size, options.max_side)
        settings |= generation.model_dump(include=CALL_FIELDS, exclude_none=True)
        if places.locked():
            raise Refusal(429, f"The queue is full ({options.max_queue} waiting). Try again shortly.")
        async with places, in_turn(turn, request):
            try:
                pictures = await asyncio.wrap_future(worker.submit(render, pipe, generation, settings))
            except ValueError as error:  # The pipeline's own checks, such as a coarser size step.
                raise Refusal(400, str(error)) from None
            except torch.OutOfMemoryError:
                raise Refusal(503, "The GPU ran out of memory. Try a smaller size.") from None
        return {"created": int(time.time()), "data": pictures, "output_format": generation.output_format or "png"}

    return app


def build_parser() -> flags.Parser:
    parser = flags.Parser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=flags.positive_integer, default=8000, help="default: %(default)s")
    parser.add_argument(
        "--max-queue", type=flags.positive_integer, default=8, metavar="N", help="requests that may wait (default: 8)"
    )
    parser.add_argument(
        "--max-side", type=flags.positive_integer, default=2048, metavar="PIXELS", help="default: %(default)s"
    )
    flags.add_quantization(parser)
    flags.add_pipeline(parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.port > 65535:
        parser.error(f"argument --port: {options.port} is above 65535")
    try:
        resolve_model(options)
        if (kind := checked_pipeline(options.model, call := flags.settings(options))) is not None:
            check_draws(kind)
        pipe = flags.pipeline(options, call)
    except (ValueError, OSError) as error:
        parser.error(" ".join(str(error).split()))
    pipe.set_progress_bar_config(disable=True)
    uvicorn.run(create_app(pipe, options), host=options.host, port=options.port)


if __name__ == "__main__":
    main()
