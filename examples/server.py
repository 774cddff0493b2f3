"""Serve a quantized pipeline at OpenAI's `POST /v1/images/generations` and `POST /v1/images/edits`.

  pip install fastapi python-multipart uvicorn
  python examples/server.py black-forest-labs/FLUX.2-dev --quantization fp8

  client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
  client.images.generate(prompt="a fox in snow", size="1024x1024").data[0].b64_json
  client.images.edit(image=open("fox.png", "rb"), prompt="make it night").data[0].b64_json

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
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import torch
import uvicorn
from diffusers import DiffusionPipeline
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from PIL import Image, ImageOps
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

from diffusers_omni_quant.cli import options as flags
from diffusers_omni_quant.cli.model import resolve_model
from diffusers_omni_quant.cli.wording import in_flags
from diffusers_omni_quant.pipeline.calling import accepted_by, flattened, upright
from diffusers_omni_quant.pipeline.index import saved_pipeline
from diffusers_omni_quant.pipeline.opening import check_sources, checked_pipeline
from diffusers_omni_quant.pipeline.running import SEED_LIMIT, check_draws, draw

MAX_BODY_BYTES = 64 * 1024
MAX_UPLOAD_BYTES, MAX_UPLOAD_SECONDS, MAX_INPUTS = 32 * 2**20, 60, 8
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


async def read_body(request: Request, content_type: str, limit: int) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != content_type:
        raise Refusal(415, f"Send the request with Content-Type: {content_type}.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise Refusal(413, f"The request is larger than {limit} bytes.")
    return bytes(body)


def validated(validate: Callable[[], Generation]) -> Generation:
    try:
        return validate()
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"])) or None
        reason = "Must not be blank" if problem["type"] == "string_pattern_mismatch" else problem["msg"]
        raise Refusal(400, f"{param or 'body'}: {reason}.", param) from None


async def read_generation(request: Request) -> Generation:
    # Any web page can make a browser post plain text to loopback, but not JSON.
    body = await read_body(request, "application/json", MAX_BODY_BYTES)
    return validated(lambda: Generation.model_validate_json(body))


async def read_edit(request: Request) -> tuple[Generation, dict[str, list[bytes]]]:
    """The fields, and the files of `image` and `mask`."""
    if "origin" in request.headers:  # Any web page can make a browser post a form to loopback. It then adds this.
        raise Refusal(403, "Edits are not taken from web pages.")

    try:
        body = await asyncio.wait_for(read_body(request, "multipart/form-data", MAX_UPLOAD_BYTES), MAX_UPLOAD_SECONDS)
        form = await MultiPartParser(request.headers, as_stream(body), max_files=64, max_fields=64).parse()
    except TimeoutError:
        raise Refusal(408, f"The upload took more than {MAX_UPLOAD_SECONDS} s.") from None
    except (MultiPartException, ValueError) as error:
        raise Refusal(400, f"body: {error}") from None
    fields: dict[str, Any] = {}
    files: dict[str, list[bytes]] = {"image": [], "mask": []}
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(form.close)
        for name, value in form.multi_items():
            if isinstance(value, str):
                fields[name] = False if (name, value) == ("stream", "false") else value
            else:
                files.setdefault(name.removesuffix("[]"), []).append(await value.read())
    for name, found in files.items():
        least, most = {"image": (1, MAX_INPUTS), "mask": (0, 1)}.get(name, (0, 0))
        if not least <= len(found) <= most:
            raise Refusal(400, f"{name}: Must be from {least} to {most} files.", name)
    return validated(lambda: Generation.model_validate(fields, strict=False)), files  # A form has only text.


async def as_stream(body: bytes) -> AsyncGenerator[bytes, None]:
    yield body


def decode(name: str, file: bytes, max_side: int) -> Image.Image:
    refusal = Refusal(400, f"{name}: Must be a PNG, JPEG or WebP picture of at most {max_side} pixels a side.", name)
    try:
        with Image.open(io.BytesIO(file), formats=("PNG", "JPEG", "WEBP")) as picture:
            if max(picture.size) > max_side:  # Before it is decoded.
                raise refusal
            return upright(picture)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise refusal from None


def read_inputs(pipe: DiffusionPipeline, files: dict[str, list[bytes]], max_side: int) -> dict[str, Any]:
    """What is to change is transparent for OpenAI, in the mask or else in the first picture, and white here."""
    images, masks = ([decode(name, file, max_side) for file in files[name]] for name in ("image", "mask"))
    for name, argument in (("image", "image"), ("mask", "mask_image")):
        if files[name] and argument not in accepted_by(pipe):
            raise Refusal(400, f"{name}: This model takes none.", name)
    inputs: dict[str, Any] = {"image": list(map(flattened, images)) if images[1:] else flattened(images[0])}
    mask = ImageOps.invert((masks or images)[0].getchannel("A"))
    if masks and (mask.size != images[0].size or not mask.getbbox()):
        raise Refusal(400, "mask: Must have the picture's size, and be transparent where that is to change.", "mask")
    return inputs | ({"mask_image": mask} if mask.getbbox() and "mask_image" in accepted_by(pipe) else {})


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
        quality = {} if generation.output_compression is None else {"quality": generation.output_compression}
        for picture in draw(pipe, generation.prompt, seed, settings):
            kind = generation.output_format or "png"
            (picture.convert("RGB") if kind == "jpeg" else picture).save(file := io.BytesIO(), kind, **quality)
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

    def check_queue() -> None:
        if places.locked():
            raise Refusal(429, f"The queue is full ({options.max_queue} waiting). Try again shortly.")

    async def answer(request: Request, generation: Generation, inputs: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """`inputs` runs in the request's turn, so that only one request's pictures are decoded at a time."""
        settings = defaults | read_size(generation.size, options.max_side)
        settings |= generation.model_dump(include=CALL_FIELDS, exclude_none=True)
        async with in_turn(turn, request):
            try:
                pictures = await asyncio.wrap_future(
                    worker.submit(lambda: render(pipe, generation, settings | inputs()))
                )
            except ValueError as error:  # The pipeline's own checks, such as a coarser size step.
                raise Refusal(
                    400, re.sub(r"give --(image|mask)", r"post its \1 to /v1/images/edits", str(error))
                ) from None
            except torch.OutOfMemoryError:
                raise Refusal(503, "The GPU ran out of memory. Try a smaller size.") from None
        return {"created": int(time.time()), "data": pictures, "output_format": generation.output_format or "png"}

    @app.post("/v1/images/generations")
    async def generate(request: Request) -> dict[str, Any]:
        generation = await read_generation(request)
        check_queue()
        async with places:
            return await answer(request, generation, dict)

    @app.post("/v1/images/edits")
    async def edit(request: Request) -> dict[str, Any]:
        check_queue()
        async with places:  # Before the upload, so that the queue bounds the memory that uploads take.
            generation, files = await read_edit(request)
            return await answer(request, generation, lambda: read_inputs(pipe, files, options.max_side))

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
        check_sources(options.model)
        # Requests may bring pictures, so the pipeline is checked and loaded for a call that has them.
        accepted, blank = accepted_by(saved_pipeline(options.model)), Image.new("RGB", (MIN_SIDE, MIN_SIDE))
        call = {name: blank for name in ("image", "mask_image") if name in accepted} | flags.settings(options)
        if (kind := checked_pipeline(options.model, call)) is not None:
            check_draws(kind)
        pipe = flags.pipeline(options, call)
    except (ValueError, OSError) as error:
        parser.error(" ".join(in_flags(str(error)).split()))
    pipe.set_progress_bar_config(disable=True)
    uvicorn.run(create_app(pipe, options), host=options.host, port=options.port)


if __name__ == "__main__":
    main()
