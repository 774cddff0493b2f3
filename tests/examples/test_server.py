import asyncio
import base64
import io
import json
import runpy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
from PIL import Image

from diffusers_omni_quant import miniature
from diffusers_omni_quant.cli import options as flags
from diffusers_omni_quant.pipeline.running import draw
from tests.comparison.support import is_red_on_blue
from tests.support.pipelines import build_pipeline

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")
uvicorn = pytest.importorskip("uvicorn")

server = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "server.py")))
PROMPT = "a red circle on blue"


def parse(*arguments):
    return server.build_parser().parse_args([str(miniature.PATH), *arguments])


@contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        runner = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=runner.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)
        try:
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=60, http_client=direct) as client:
                yield client
        finally:
            runner.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client():
    options = parse("--quantization", "fp8", "--height", "64", "--width", "64", "--steps", "4", "--max-side", "128")
    with serving(server.create_app(flags.pipeline(options, {}), options)) as client:
        yield client


def decoded(picture):
    return Image.open(io.BytesIO(base64.b64decode(picture.b64_json)))


def test_it_binds_to_loopback_by_default(monkeypatch):
    bound = {}
    monkeypatch.setattr(uvicorn, "run", lambda app, **address: bound.update(address))
    server.main([str(miniature.PATH)])
    assert bound == {"host": "127.0.0.1", "port": 8000}


def test_the_openai_client_gets_pictures_that_a_seed_repeats(client):
    first, second = client.images.generate(prompt=PROMPT, n=2, model="any", extra_body={"seed": 5}).data
    (again,) = client.images.generate(prompt=PROMPT, response_format="b64_json", extra_body={"seed": second.seed}).data
    assert is_red_on_blue(decoded(first))
    assert first.b64_json != second.b64_json == again.b64_json


def test_size_and_format_are_honoured(client):
    image = decoded(client.images.generate(prompt=PROMPT, size="96x64", output_format="jpeg").data[0])
    assert (image.size, image.format) == ((96, 64), "JPEG")


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("prompt", " "),
        ("prompt", "x" * 4001),
        ("n", 0),
        ("n", 5),
        ("size", "144x64"),
        ("size", "70x64"),
        ("size", "large"),
        ("response_format", "url"),
        ("seed", -1),
        ("style", "vivid"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_field_is_a_400_that_names_it(client, param, value):
    with pytest.raises(openai.BadRequestError, match=f"{param}: ") as refusal:
        client.images.generate(prompt=PROMPT, extra_body={param: value})
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("body", "content_type", "status"),
    [("{", "application/json", 400), (" " * 70_000, "application/json", 413), ('{"prompt": "a"}', "text/plain", 415)],
    ids=["broken", "huge", "not-json"],
)
def test_a_bad_body_is_refused_in_openais_shape(client, body, content_type, status):
    connection = HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request("POST", "/v1/images/generations", body, {"Content-Type": content_type})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["type"]) == (status, "invalid_request_error")
    connection.close()


def upload(picture, format="png"):
    picture.save(file := io.BytesIO(), format)
    return f"picture.{format}", file.getvalue()


RED, GREEN = (Image.new("RGB", (64, 64), colour) for colour in ("red", "green"))


def test_an_edit_is_what_the_pipeline_draws_from_those_pictures(client):
    options = parse("--quantization", "fp8")
    pipe, sizes = flags.pipeline(options, {}), {"height": 64, "width": 96, "num_inference_steps": 2}
    fields = {"prompt": PROMPT, "size": "96x64", "stream": False, "extra_body": {"seed": 3, "num_inference_steps": 2}}
    for sent, given in ((upload(RED), RED), ([upload(RED), upload(GREEN)], [RED, GREEN])):
        (found,) = client.images.edit(image=sent, **fields).data
        assert decoded(found).tobytes() == draw(pipe, PROMPT, 3, sizes | {"image": given})[0].tobytes()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"image": ("a.png", b"no picture")}, "image"),
        ({"image": ("a.png", upload(RED)[1][:60])}, "image"),
        ({"image": upload(RED, "bmp")}, "image"),
        ({"image": upload(Image.new("1", (129, 64)))}, "image"),
        ({"image": [upload(RED)] * 9}, "image"),
        ({"mask": upload(RED)}, "mask"),
        ({"n": 5}, "n"),
        ({"input_fidelity": "high"}, "input_fidelity"),
    ],
    ids=["no picture", "cut off", "bmp", "wide", "nine", "mask", "n", "unknown"],
)
def test_a_bad_edit_is_a_400_that_names_its_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.images.edit(**{"prompt": PROMPT, "image": upload(RED)} | fields)
    assert refusal.value.param == param


def test_a_web_page_and_a_large_upload_are_refused(client, monkeypatch):
    with pytest.raises(openai.PermissionDeniedError):
        client.images.edit(prompt=PROMPT, image=upload(RED), extra_headers={"Origin": "null"})
    monkeypatch.setitem(server.read_edit.__globals__, "MAX_UPLOAD_BYTES", 100)
    with pytest.raises(openai.APIStatusError, match="413"):
        client.images.edit(prompt=PROMPT, image=upload(RED))


def test_an_inpainting_pipeline_starts_and_changes_what_is_transparent(tmp_path, monkeypatch):
    diffusers.FluxInpaintPipeline(**build_pipeline("flux1").components).save_pretrained(tmp_path)
    apps, masks, call = [], [], diffusers.FluxInpaintPipeline.check_inputs
    monkeypatch.setattr(uvicorn, "run", lambda app, **address: apps.append(app))
    server.main([str(tmp_path), "--steps", "2", "--set", "max_sequence_length=16"])

    def check_inputs(pipe, prompt, prompt_2, image, mask_image, *others, **more):
        masks.append(mask_image.tobytes())
        return call(pipe, prompt, prompt_2, image, mask_image, *others, **more)

    monkeypatch.setattr(diffusers.FluxInpaintPipeline, "check_inputs", check_inputs)
    (cut := RED.convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 64, 16))
    with serving(*apps) as client:
        for files in ({"image": upload(RED), "mask": upload(cut)}, {"image": upload(cut)}):
            assert decoded(client.images.edit(prompt=PROMPT, size="64x64", **files).data[0]).size == (64, 64)
        with pytest.raises(openai.BadRequestError, match="be transparent"):
            client.images.edit(prompt=PROMPT, image=upload(RED), mask=upload(GREEN))
        with pytest.raises(openai.BadRequestError, match="/v1/images/edits"):
            client.images.generate(prompt=PROMPT)
    assert masks == [b"\xff" * 64 * 16 + bytes(64 * 48)] * 2


class HeldPipeline:
    def __init__(self):
        self.started, self.release, self.prompts = threading.Event(), threading.Event(), []

    def __call__(self, prompt, generator):
        self.prompts.append(prompt)
        self.started.set()
        assert self.release.wait(60)
        return SimpleNamespace(images=[Image.new("RGB", (8, 8))])


def test_one_runs_one_waits_and_the_next_is_turned_away():
    pipe = HeldPipeline()
    with serving(server.create_app(pipe, parse("--max-queue", "1"))) as client, ThreadPoolExecutor(3) as pool:
        requests = [pool.submit(client.images.generate, prompt=PROMPT) for _ in range(3)]
        turned_away = next(as_completed(requests))
        assert pipe.started.wait(60)
        running = len(pipe.prompts)
        pipe.release.set()

        assert isinstance(turned_away.exception(), openai.RateLimitError) and running == 1
        assert sum(request.exception() is None for request in requests) == 2
        assert client.images.generate(prompt=PROMPT).data


def test_other_engines_fields_reach_the_pipeline_and_the_model_is_listed(client):
    def picture(**fields):
        return client.images.generate(prompt=PROMPT, quality="auto", extra_body={"seed": 1, **fields}).data[0].b64_json

    assert picture(stream=False) == picture(num_inference_steps=4) != picture(num_inference_steps=1)
    with pytest.raises(openai.BadRequestError, match="true_cfg_scale"):
        picture(true_cfg_scale=4)
    assert [model.id for model in client.models.list()] == ["miniature"]


def test_a_client_that_leaves_gives_up_its_place():
    async def leave():
        turn = asyncio.Lock()
        await turn.acquire()
        with pytest.raises(server.Refusal):
            async with server.in_turn(turn, SimpleNamespace(receive=lambda: asyncio.sleep(0))):
                pytest.fail("it is not this client's turn")
        turn.release()
        async with server.in_turn(turn, SimpleNamespace(receive=asyncio.Event().wait)):
            assert turn.locked()
        return turn.locked()

    assert not asyncio.run(leave())


def test_it_answers_a_health_check(client):
    assert client.get(str(client.base_url).removesuffix("v1/") + "health", cast_to=object) == {"status": "ok"}


def test_it_does_not_start_on_a_video_pipeline(tmp_path, capsys):
    (tmp_path / "model_index.json").write_text('{"_class_name": "WanPipeline"}')
    with pytest.raises(SystemExit, match="2"):
        server.main([str(tmp_path)])
    assert "WanPipeline makes video" in capsys.readouterr().err
