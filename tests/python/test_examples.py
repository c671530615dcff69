"""The examples, run on tiny models with the signatures of the real ones."""

import json
import re
import shutil

import jsonschema
import kubernetes_validate
import numpy as np
import pytest
import yaml
from onnx.helper import make_node

import onnx
from harness import MINILM, PROJECT, declare, model_of

EXAMPLES = PROJECT / "examples"


def save_lookalike(path, inputs, output):
    """A model that passes its first input through, so that it builds whatever the others are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nodes = [make_node("Mul", [inputs[0].name, "k"], [output.name])]
    onnx.save(model_of(nodes, inputs, [output], {"k": np.float32([2])}), path)


def cards(sandbox):
    return {card["model"]: card for card in map(json.loads, sandbox.run("cache list --json").splitlines())}


def test_the_diffusion_pipeline_builds_for_real(sandbox):
    latent, image = ["batch", 4, "h", "w"], ["batch", 3, "height", "width"]
    unet = [declare("sample", latent), declare("timestep", [1]), declare("encoder_hidden_states", ["batch", "s", 768])]
    parts = {
        "unet": (unet, declare("out_sample", latent)),
        "controlnet": (
            [*unet, declare("controlnet_cond", image), declare("conditioning_scale", [1])],
            declare("mid", latent),
        ),
        "vae_encoder": ([declare("sample", image)], declare("latent_sample", ["batch", "c", "a", "b"])),
        "vae_decoder": ([declare("latent_sample", latent)], declare("sample", ["batch", "c", "a", "b"])),
        "safety_checker": (
            [declare("clip_input", ["batch", "c", "h", "w"])],
            declare("scores", ["batch", "c", "h", "w"]),
        ),
    }
    for name, (inputs, output) in parts.items():
        save_lookalike(sandbox.root / "sd" / name / "model.onnx", inputs, output)
    sandbox.use_rtx()
    sandbox.run(
        f"--manifest {EXAMPLES}/diffusion/triton-provision.yaml --builder native", MODELS=str(sandbox.root / "sd")
    )
    profiles = {name: card["profiles"][0] for name, card in cards(sandbox).items()}
    assert profiles["unet"]["sample"] == [[2, 4, 4], [4, 4, 4], [64, 64, 96], [64, 64, 96]]
    assert profiles["unet"]["encoder_hidden_states"][1] == [77, 77, 154]
    assert profiles["controlnet"]["controlnet_cond"] == [[2, 4, 4], [3, 3, 3], [512, 512, 768], [512, 512, 768]]
    assert profiles["vae_decoder"]["latent_sample"][::2] == [[1, 2, 2], [64, 64, 96]]
    assert profiles["vae_encoder"]["sample"][2] == [512, 512, 768] and len(profiles) == 5


def test_grounding_dino_is_a_drop_in_for_its_script(sandbox):
    integers = ["input_ids", "attention_mask", "position_ids", "token_type_ids"]
    inputs = [declare("inputs", ["batch_size", 3, "height", "width"])]
    inputs += [declare(name, ["batch_size", "n"], onnx.TensorProto.INT64) for name in integers]
    inputs += [declare("text_token_mask", ["batch_size", "n", "n"], onnx.TensorProto.BOOL)]
    path = sandbox.root / "storage/resources/v1/mgdino_mask_head_pruned_dynamic_batch.onnx"
    save_lookalike(path, inputs, declare("pred_logits", ["unnamed", "a", "b", "c"]))
    folder = sandbox.root / "repo/gdino_trt"
    folder.mkdir(parents=True)
    (folder / "config.pbtxt").write_text('name: "gdino_trt"\nplatform: "tensorrt_plan"\nmax_batch_size: 4\n')
    manifest = str(EXAMPLES / "grounding-dino/triton-provision.yaml")
    output = sandbox.run("--batch 8", TRITON_PROVISION_MANIFEST=manifest, STORAGE="storage", ENGINE_CACHE_DIR="")
    assert f"RESOLVE_OK: gdino-onnx={path}" in output
    assert f"MISS {path.name} b8 -> will build {sandbox.root}/storage/engines/" in output
    largest = "attention_mask:8x256,input_ids:8x256,inputs:8x3x544x960,position_ids:8x256,text_token_mask:8x256x256"
    assert f"--maxShapes={largest},token_type_ids:8x256 --fp16" in (sandbox.root / "builds.log").read_text()
    assert (
        "\nmax_batch_size: 8\n" in (folder / "config.pbtxt").read_text() and (folder / "1/model.onnx").resolve() == path
    )


def test_the_schema_accepts_the_examples_and_rejects_mistakes(sandbox):
    schema = json.loads(sandbox.run("schema"))
    manifests = [*EXAMPLES.rglob("triton-provision.yaml"), PROJECT / "tests/fixtures/tuned.yaml"]
    assert len(manifests) == 4
    for path in manifests:
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    jsonschema.validate(
        yaml.safe_load("x-a: 1\ndefaults: { batching: on, precision: FP16, batch: '${B}', plugins: a.so }"), schema
    )
    for mistake in [
        "modles: {}",
        "defaults: { precision: half }",
        "defaults: { batch: { mx: 4 } }",
        "defaults: { batch: 0 }",
    ]:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(mistake), schema)


def test_the_kubernetes_objects_are_valid_and_their_commands_work(sandbox, s3):
    objects = [it for path in sorted(EXAMPLES.glob("kubernetes/*.yaml")) for it in yaml.safe_load_all(path.read_text())]
    for it in objects:
        kubernetes_validate.validate(it, "1.33", strict=True)
    deployment, settings, job, _ = objects
    sandbox.env |= settings["data"] | s3.env | {"MINILM": str(MINILM), "TRITON_REPO": ""}

    def pod(name, workload, status):
        """Lays the files out as the Dockerfile does, and runs the container's arguments."""
        shutil.copytree(EXAMPLES, sandbox.root / name)
        arguments = " ".join(workload["spec"]["template"]["spec"]["containers"][0]["args"]).replace(
            "tritonserver", "echo"
        )
        return sandbox.run(
            arguments,
            status,
            TRITON_PROVISION_MANIFEST=f"{name}/triton-provision.yaml",
            ENGINE_CACHE_DIR=f"{name}/plans",
        )

    assert "MISS" in pod("early", deployment, 5)
    assert "pushed embedder" in pod("job", job, 0)
    assert "HIT_EXACT" in (output := pod("serving", deployment, 0)) and "\n--model-repository=" in output


def test_the_dockerfile_copies_files_that_exist():
    copied = re.findall(r"^COPY (?!--from)(.*) \S+$", (EXAMPLES / "Dockerfile").read_text(), re.MULTILINE)
    sources = " ".join(copied).split()
    assert len(sources) == 6 and all((PROJECT / source).exists() for source in sources)
