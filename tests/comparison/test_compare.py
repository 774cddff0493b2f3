import json
import shutil
import weakref

import diffusers
import pytest
import torch
from PIL import Image

from diffusers_omni_quant import miniature, pipeline_config
from diffusers_omni_quant.comparison import compare, comparing
from diffusers_omni_quant.comparison.identity import identity_of
from diffusers_omni_quant.comparison.sheet import difference
from diffusers_omni_quant.pipeline.opening import load_pipeline
from diffusers_omni_quant.pipeline.running import draw
from tests.comparison import support
from tests.comparison.support import write_lora
from tests.support.hub import hub  # noqa: F401
from tests.support.pipelines import build_pipeline
from tests.support.shallow import OUT_LAYERS, SHALLOW

PROMPT = "a red circle on blue [/bold] <script>alert(1)</script>"
QUICK = support.QUICK | OUT_LAYERS
TRANSFORMER_ONLY = {"transformer": "fp8"}


@pytest.fixture
def loads(monkeypatch):
    """For each load: its config, and whether an earlier transformer was still in memory."""
    seen, transformers, load = [], [], comparing.load_pipeline

    def watched(model, config, **keywords):
        seen.append((config, any(reference() is not None for reference in transformers)))
        pipe = load(model, config, **keywords)
        transformers.append(weakref.ref(pipe.transformer))
        return pipe

    monkeypatch.setattr(comparing, "load_pipeline", watched)
    return seen


def test_each_setting_is_measured_alone_against_bf16(loads):
    settings = [TRANSFORMER_ONLY, pipeline_config({"text_encoder": "fp8"})]
    data = compare(SHALLOW, settings, miniature.PROMPTS[:2], **QUICK).to_dict()

    assert [overlapped for _, overlapped in loads] == [False] * 3
    baseline, (transformer, encoder) = data["baseline"], data["runs"]
    assert (transformer["label"], encoder["label"]) == ("transformer: fp8", "text_encoder: fp8")
    assert [score["prompt"] for score in encoder["scores"]] == list(miniature.PROMPTS[:2])
    assert all(score["embedding_error"] == 0 and score["psnr"] < 100 for score in transformer["scores"])
    assert all(0 < score["embedding_error"] < 0.15 for score in encoder["scores"])
    assert transformer["weight_bytes"]["transformer"] < 0.8 * baseline["weight_bytes"]["transformer"]
    assert transformer["weight_bytes"]["text_encoder"] == baseline["weight_bytes"]["text_encoder"]
    assert len(baseline["seconds"]) == 2


def test_the_result_prints_displays_and_saves_with_prompts_as_text(tmp_path):
    comparison = compare(SHALLOW, "fp8", PROMPT, **QUICK)
    assert PROMPT in str(comparison) and "LPIPS was not measured" in str(comparison)
    assert "&lt;script&gt;" in comparison._repr_html_() and "<script>" not in comparison._repr_html_()

    comparison.save(tmp_path)
    assert json.loads((tmp_path / "comparison.json").read_text()) == comparison.to_dict()
    assert Image.open(tmp_path / "comparison.png").tobytes() == comparison.sheet().tobytes()
    with pytest.raises(FileExistsError, match="overwrite"):
        comparison.save(tmp_path)


def test_a_saved_baseline_stands_in_for_bf16_only_for_the_same_inputs(tmp_path, loads):
    keywords = {"baseline": tmp_path / "new" / "bf16.safetensors", **QUICK}
    first, second = (compare(SHALLOW, "fp8", PROMPT, **keywords).to_dict() for _ in range(2))
    assert [config is None for config, _ in loads] == [True, False, False]
    assert second["baseline"] == first["baseline"]
    assert second["runs"][0]["scores"] == first["runs"][0]["scores"]

    with pytest.raises(ValueError, match="made with seed 0, not 1"):
        compare(SHALLOW, "fp8", PROMPT, seed=1, **keywords)


@pytest.mark.parametrize("changed", ["folder", "loaded", "lora"])
def test_a_baseline_is_refused_once_the_weights_have_changed(changed, tmp_path):
    folder = shutil.copytree(SHALLOW, tmp_path / "model", ignore=shutil.ignore_patterns("__*"))
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16)
    lora = write_lora(tmp_path / "lora.safetensors")
    keywords = {"baseline": folder / "bf16.safetensors", "lora": lora if changed == "lora" else None, **QUICK}
    model = pipe if changed == "loaded" else folder
    first, second = (compare(model, TRANSFORMER_ONLY, PROMPT, **keywords).to_dict() for _ in range(2))
    assert second["baseline"] == first["baseline"]
    pipe.transformer.proj_out.weight.data *= 1.3
    if changed == "folder":
        pipe.transformer.save_pretrained(folder / "transformer")
    if changed == "lora":
        lora.write_bytes(lora.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match="before the model or a LoRA changed"):
        compare(model, TRANSFORMER_ONLY, PROMPT, **keywords)


def test_a_repository_is_known_by_its_commit(hub, tmp_path):  # noqa: F811
    (index := tmp_path / "repo/model_index.json").parent.mkdir()
    index.write_text("{}")
    hub.add("maker/base", index.parent)
    first = identity_of("maker/base", local_files_only=False)
    assert identity_of("maker/base", local_files_only=True) == first
    index.with_name("weights").write_text("new")
    assert identity_of("maker/base", local_files_only=False) != first


def test_another_file_is_neither_taken_for_a_baseline_nor_replaced(tmp_path):
    before = write_lora(path := tmp_path / "lora.safetensors").read_bytes()
    with pytest.raises(ValueError, match="not a baseline"):
        compare(SHALLOW, "fp8", PROMPT, baseline=path, **QUICK)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"quantization": ["fp8", "fp9"]}, "fp9"),
        ({"quantization": {"text_encodr": "fp8"}}, "text_encoder"),
        ({"quantization": []}, "at least one"),
        ({"quantization": [None]}, "BF16"),
        ({"baseline_offload": "disk"}, "model or sequential"),
        ({"height": 16}, "at least 32"),
        ({"generator": torch.Generator()}, "seed"),
    ],
)
def test_mistakes_show_before_anything_is_loaded(loads, mistake, cause):
    with pytest.raises(ValueError, match=cause):
        compare(SHALLOW, **{"quantization": "fp8", "prompts": PROMPT, **QUICK, **mistake})
    assert not loads


def test_an_argument_that_the_pipeline_lacks_is_named():
    with pytest.raises(ValueError, match="Flux2Pipeline takes no 'steps' argument"):
        compare(SHALLOW, "fp8", PROMPT, steps=4)


def test_the_sheet_shows_where_the_pictures_differ():
    baseline = Image.new("RGB", (3, 1), (100, 100, 100))
    (picture := baseline.copy()).putdata([(100, 100, 100), (100, 97, 101), (255, 0, 0)])
    assert list(difference(picture, baseline).tobytes()) == [0, 24, 255]
    sheet = compare(SHALLOW, "Q2_K", miniature.PROMPTS[0], **QUICK).sheet()
    darkest, brightest = sheet.crop((230, sheet.height - 190, 400, sheet.height - 30)).convert("L").getextrema()
    assert darkest < 40 < brightest and sheet.height > 2 * 192


def test_a_video_is_compared_frame_by_frame_and_its_baseline_is_kept(tmp_path):
    build_pipeline("wan").save_pretrained(tmp_path / "wan")
    call = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2, "max_sequence_length": 16}
    call |= {"baseline": tmp_path / "bf16.safetensors", "dtype": torch.float32}
    first, second = (compare(tmp_path / "wan", "Q2_K", "a fox", **call) for _ in range(2))
    (score,) = first.to_dict()["runs"][0]["scores"]
    assert score["psnr"] < 100 and second.to_dict()["runs"][0]["scores"] == [score]
    assert 4 * 192 < first.sheet().height < 6 * 192 and second.sheet().tobytes() == first.sheet().tobytes()


def test_a_loaded_pipeline_scores_as_its_folder_does_and_is_left_as_it_was(tmp_path, device):
    pipe, quantized = (load_pipeline(SHALLOW, spec).to(device) for spec in (None, TRANSFORMER_ONLY))
    before = [(id(each), each.device, each.clone()) for each in pipe.transformer.parameters()]
    picture = draw(pipe, PROMPT, 0, QUICK)[0].tobytes()
    call = QUICK | {"lora": write_lora(tmp_path / "style.safetensors")}

    (expected,) = compare(SHALLOW, TRANSFORMER_ONLY, PROMPT, **call).to_dict()["runs"]
    runs = compare(pipe, [TRANSFORMER_ONLY, quantized], PROMPT, **call).to_dict()["runs"]

    assert [run["scores"] for run in runs] == [expected["scores"]] * 2
    assert [run["label"] for run in runs] == ["transformer: fp8 (1)", "transformer: fp8 (2)"]
    for (identity, place, values), now in zip(before, pipe.transformer.parameters(), strict=True):
        assert (identity, place) == (id(now), now.device) and torch.equal(values, now)
    assert not pipe.get_list_adapters() and draw(pipe, PROMPT, 0, QUICK)[0].tobytes() == picture


@pytest.mark.parametrize(
    ("spec", "setting", "cause"),
    [
        ("fp8", "int8", "no BF16 baseline"),
        (None, "model.gguf", "given a file"),
        (None, {"text": "fp8"}, "text_encoder"),
    ],
)
def test_what_a_loaded_pipeline_cannot_do_is_said_first(spec, setting, cause):
    with pytest.raises(ValueError, match=cause):
        compare(load_pipeline(SHALLOW, spec), setting, PROMPT)


def test_a_loaded_pipeline_with_a_step_cache_is_refused():
    pipe = load_pipeline(SHALLOW)
    pipe.transformer.enable_cache(diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500))
    with pytest.raises(ValueError, match="transformer has a step cache"):
        compare(pipe, "Q2_K", PROMPT, **QUICK)


def test_attention_that_never_ran_is_not_scored_in_silence():
    spec = {"transformer": {"method": "int8", "attention": "sparse"}}
    with pytest.warns(UserWarning, match="ran no sparse attention"):
        result = compare(SHALLOW, spec, "a red circle", **QUICK | {"num_inference_steps": 1})
    assert "did not apply" in json.dumps(result.to_dict())
