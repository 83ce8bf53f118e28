"""`pull`, `list` and `rm`, on a cache that Python's client of the hub shares."""

import json
import os
import subprocess

from huggingface_hub import scan_cache_dir, snapshot_download
from support import WARPWEFT, Server

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OTHER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and not file.is_symlink())


def test_rm_frees_what_list_showed_and_leaves_the_cache_sound(tmp_path):
    cache = tmp_path / "hub"
    variables = {"HF_HUB_CACHE": str(cache), "WARPWEFT_DATA": str(tmp_path / "data"), "HOME": str(tmp_path)}

    def run(*arguments):
        return json.loads(subprocess.check_output([WARPWEFT, "--json", *arguments], env=os.environ | variables))

    wanted = {"cache_dir": cache, "allow_patterns": ["*.json", "model.safetensors"]}
    snapshot_download(OTHER, **wanted)
    run("pull", f"https://huggingface.co/{MODEL}")
    sizes = {model["name"]: model["bytes"] for model in run("list")["models"]}
    assert sizes.keys() == {repository.repo_id for repository in scan_cache_dir(cache).repos} == {MODEL, OTHER}
    with Server(None, "--all", variables=variables | {"HF_HUB_OFFLINE": "1"}) as server:
        assert {model["id"] for model in json.loads(server.send("GET", "/v1/models").text)["data"]} == {MODEL, OTHER}

    for name, left in [(OTHER, [MODEL]), (MODEL, [])]:
        before = stored_bytes(cache)
        [deleted] = run("rm", name)["deleted"]
        assert before - stored_bytes(cache) == deleted["bytes"] == sizes[name]
        scan = scan_cache_dir(cache)
        assert ([repository.repo_id for repository in scan.repos], scan.warnings) == (left, [])
    assert os.path.getsize(f"{snapshot_download(OTHER, **wanted)}/model.safetensors") > 9e7
