"""The conformance checkpoints, and a stand-in for the Hugging Face Hub."""

import json

import huggingface_hub.utils
import torch
from safetensors.torch import load_file, save_file

import qmm
from tests.support import assert_same_weight, shared

K_PROJ, V_PROJ = "model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.v_proj"
WEIGHT = f"{K_PROJ}.weight"


def original(case):
    return shared(f"conformance/checkpoints/{case}")


class Copy:
    """A case's config and tensors to change, and then to write into `folder`."""

    def __init__(self, case, folder):
        self.folder, self.tensors = folder, load_file(original(case) / "model.safetensors")
        self.whole = json.loads((original(case) / "config.json").read_text())
        self.config = self.whole["quantization_config"]
        self.group = self.config.get("config_groups", {}).get("group_0")

    def write(self):
        (self.folder / "config.json").write_text(json.dumps(self.whole))
        save_file({name: tensor.clone() for name, tensor in self.tensors.items()}, self.folder / "model.safetensors")
        return self.folder

    def load(self):
        return qmm.load(self.write())

    def adopt(self, case, name):
        """Add another case's k_proj under `name`, and return its weight."""
        for key, tensor in load_file(original(case) / "model.safetensors").items():
            if key.startswith(K_PROJ):
                self.tensors[key.replace(K_PROJ, name)] = tensor
        return qmm.load(original(case))[WEIGHT]


def assert_same_checkpoint(got, case):
    wanted = qmm.load(original(case))
    assert got.keys() == wanted.keys()
    for key, value in wanted.items():
        if isinstance(value, qmm.Quantized):
            assert_same_weight(got[key], value)
        else:
            assert torch.equal(got[key], value)


def serve_as_hub(patch, folder, snapshot):
    """Make a download move the files that it asks for from `folder` to the new folder `snapshot`."""

    def snapshot_download(name, revision, **patterns):
        files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        for file in huggingface_hub.utils.filter_repo_objects(files, **patterns):
            (folder / file).rename(snapshot / file)
        return str(snapshot)

    snapshot.mkdir()
    patch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
