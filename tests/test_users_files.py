"""No command deletes or replaces a user's file, and no report copies their records."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.numpy import save_file

import cbmlib
from cbmlib import CbmlibError
from cbmlib import cache as the_cache
from cbmlib.cli.output import RUN_FILES, OutputFile, OutputFolder
from cbmlib.data import ConceptData, Images, Split, Texts

ROLES = ("--label=y", "--concepts=c", "--features=x?")
TRAIN = ("train", "rows.csv", *ROLES, "--model=joint-cbm", "--setting=epochs=1", "--no-by-concept")
COMPARE = ("compare", "rows.csv", *ROLES, "--models=joint-cbm", "--setting=epochs=1", "--seeds=1")
MD5 = hashlib.md5(b"a scan").hexdigest()


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch, cache):
    """A small table, in an empty working folder."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    x = np.random.default_rng(0).normal(size=(100, 2))
    table = pd.DataFrame({"id": range(100), "x0": x[:, 0], "x1": x[:, 1]})
    table = table.assign(c=x[:, 0] > 0, y=x.sum(1) > 0)
    table.to_csv("rows.csv", index=False)
    return table


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_clearing_a_shared_cache_removes_cbmlibs_files_and_no_other(cli, cache, monkeypatch):
    key = MD5[:24]
    for kind in the_cache.KINDS:
        for folder in (cache / kind, cache / kind / "mine", cache / kind / MD5):
            folder.mkdir(parents=True, exist_ok=True)
            for stem in (f"scan_{MD5}", f".{MD5}", key, f"run-{key}", f"{key}-1"):
                np.save(folder / f"{stem}.npy", np.ones(3))
                save_file({"a": np.ones(3)}, folder / f"{stem}.safetensors")
                (folder / f"{stem}.json").write_text("{}")
            (folder / "data").write_text("mine")
        (cache / kind / f"{MD5}.lock").write_text("mine")
    best = cache / "models" / "best.safetensors"  # an entry that the user has kept
    the_cache.write(best, {}, {})
    the_cache.entry_path("models", f"link-{key}").symlink_to(best)
    (cache / "scratch" / f"cbmlib-{MD5}").symlink_to(cache / "scratch" / "mine")
    for path in contents(cache):
        os.utime(path, (0, 0))
    users = contents(cache)

    monkeypatch.setattr(the_cache.arrays, "IN_MEMORY", 0)
    array = cache / "features" / f"{the_cache.key_of('array')}.npy"
    assert the_cache.joined(lambda: iter([np.eye(2)]), 2, array).tolist() == [[1, 0], [0, 1]]
    the_cache.write(the_cache.entry_path("scores", f"xor-cem-{the_cache.key_of(1)}"), {}, {})
    unfinished = cache / "models" / f".cbmlib-{MD5}.safetensors"
    unfinished.write_text("cut short by a kill")
    os.utime(unfinished, (0, 0))
    with the_cache.scratch_folder():  # which sweeps, too
        assert len(contents(cache)) > len(users) + 2

    assert cli("cache", "clear")[0] == 0
    assert contents(cache) == users


@pytest.mark.parametrize("link", [shutil.move, os.symlink, os.link])
def test_a_joined_table_is_not_replaced(cli, rows, link):
    rows[["id"]].assign(fold=["train"] * 80 + ["test"] * 20).to_csv("folds.csv", index=False)
    link("folds.csv", "splits.csv")
    joined = "folds.csv" if Path("folds.csv").exists() else "splits.csv"
    before = contents(".")
    code, _ = cli(*TRAIN, "--join", joined, "--split=fold", "--out=.", "--overwrite")
    assert "splits.csv is the input" in code and contents(".") == before


def test_an_audits_page_replaces_no_table(cli, rows):
    rows[["id"]].assign(r0=rows["x0"]).to_csv("codes.csv", index=False)
    before = contents(".")
    audit = ("audit", "rows.csv", *ROLES[:2], "--representation=r0", "--join=codes.csv")
    assert "is the input" in cli(*audit, "--html=codes.csv", "--overwrite")[0]
    assert contents(".") == before


@pytest.mark.slow
def test_predictions_replace_no_input_but_do_replace_earlier_ones(cli, rows):
    assert cli(*TRAIN, "--out=run")[0] == 0
    Path("new").mkdir()
    rows[["id", "x0"]].to_csv("new/test.csv", index=False)
    rows[["id", "x1"]].to_csv("more.csv", index=False)
    os.link("new/test.csv", "link.csv")
    predict = ("predict", "run", "new", "--join=more.csv", "--overwrite", "--out")
    before = contents(".")
    for target in ("more.csv", "new/test.csv", "link.csv", *(f"run/{n}" for n in RUN_FILES)):
        assert "the input" in cli(*predict, target)[0]
    assert contents(".") == before
    for _ in range(2):
        assert cli(*predict, "run/predictions.csv")[0] == 0
    shutil.copy("run/predictions.csv", "new")
    OutputFile(Path("new/predictions.csv"), True, [Path("new")]).write(b"newer predictions")


def test_a_file_that_no_option_names_is_an_input_once_it_is_read():
    Path("photos").mkdir()
    for name in ("read.png", "other.png"):
        Image.new("RGB", (4, 4)).save(f"photos/{name}")
    os.link("photos/read.png", "link.csv")
    unread, linked = (OutputFile(Path(name), True, []) for name in ("photos/other.png", "link.csv"))
    Images([Path("photos/read.png")]).digest()
    with pytest.raises(CbmlibError, match=r"link\.csv is the input"):
        linked.write(b"predictions")
    unread.write(b"predictions")
    assert Path("photos/other.png").read_bytes() == b"predictions"
    with pytest.raises(CbmlibError, match="in the input folder"):
        OutputFile(Path("photos/read.png"), True, [Path("photos")])
    OutputFile(Path("photos/new.csv"), False, [Path("photos")])


@pytest.mark.parametrize("name", [*RUN_FILES, "comparison.csv", "comparison.html"])
def test_overwriting_a_folder_costs_no_unrelated_file(cli, name):
    Path(name).write_text('{"format_version": 1, "mine": "line,split"}')
    before = contents(".")
    code, _ = cli(*(TRAIN if name in RUN_FILES else COMPARE), "--out=.", "--overwrite")
    assert f"{name} would be replaced" in code and contents(".") == before


@pytest.mark.slow
@pytest.mark.parametrize("command", [TRAIN, COMPARE])
def test_cbmlibs_own_output_is_overwritten_beside_the_input(cli, command):
    table = Path("rows.csv").read_bytes()
    assert cli(*command, "--out=.", "--overwrite")[0] == 0
    first = contents(".")
    code, printed = cli(*command, "--out=.", "--overwrite", "--seed=1")
    assert code == 0 and "Running on " in printed.err
    assert contents(".") != first and Path("rows.csv").read_bytes() == table


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_releases_folder_can_be_overwritten(version):
    shutil.copytree(Path(__file__).parent / "stored" / f"folder-version-{version}", "run")
    OutputFolder(Path("run"), True, [], RUN_FILES)


def test_a_file_that_appears_during_a_run_is_kept_and_so_is_the_run():
    with (
        pytest.raises(CbmlibError, match="This run is saved in"),
        OutputFolder(Path("run"), False, [], ["splits.csv"]).claimed() as folder,
    ):
        (folder / "splits.csv").write_text("the run's")
        Path("run/splits.csv").write_text("mine")
    assert Path("run/splits.csv").read_text() == "mine"
    assert [path.read_text() for path in Path("run").glob("*/splits.csv")] == ["the run's"]


def test_a_second_run_is_kept_out_of_a_folder(cli):
    with OutputFolder(Path("run"), False, [], ["first"]).claimed() as folder:
        assert "Another run" in cli(*TRAIN, "--out=run", "--overwrite")[0]
        (folder / "first").touch()
    assert [path.name for path in Path("run").iterdir()] == ["first"]


KILLED = """
import os, sys
from pathlib import Path
from cbmlib.cli.output import OutputFolder

def replace(source, target):
    os.replace(source, target)
    os._exit(1)

Path.replace = replace
with OutputFolder(Path("run"), False, [], ["layout.json"]).claimed() as folder:
    (folder / "layout.json").touch()
    if sys.argv[1] == "writing":
        os._exit(1)
"""


@pytest.mark.parametrize("when", ["writing", "moving"])
def test_a_kill_does_not_block_the_rerun(cli, when):
    assert subprocess.run([sys.executable, "-c", KILLED, when]).returncode == 1
    assert any(Path("run").iterdir())
    assert cli(*TRAIN, "--out=run")[0] == 0
    assert {path.name for path in Path("run").iterdir()} == set(RUN_FILES)
    assert "--overwrite" in cli(*TRAIN, "--out=run")[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["texts", "images"])
@pytest.mark.usefixtures("brief_audits")
def test_a_report_holds_records_only_when_examples_are_asked_for(kind):
    c, y = np.random.default_rng(0).integers(2, size=(2, 200))
    if kind == "texts":
        x, record = Texts(f"{label} is a private note" for label in y), "private note"
    else:
        pixels = np.stack([np.full((8, 8, 3), label, np.uint8) for label in y])
        x, record = Images(pixels), "image/jpeg"
    rows = Split(x, c[:, None], y)
    splits = {"train": rows[:100], "val": rows[:100], "test": rows}
    data = ConceptData("records", splits, ["c"], ["no", "yes"])

    def read_label(inputs):
        labels = [int(text[0]) for text in inputs] if kind == "texts" else inputs[:, 0, 0, 0]
        return torch.as_tensor(labels).float()[:, None]

    def model(inputs, concepts, mask):
        return 8 * read_label(inputs) - 4 + concepts

    def written(**options):
        report = cbmlib.audit_model(model, data, representation=read_label, image_size=8, **options)
        assert report.found and len(report.examples) == 8
        report.save_html("audit.html")
        return Path("audit.html").read_text("utf-8"), f"{report}{json.dumps(report.to_dict())}"

    assert [record in text for text in written()] == [False, False]
    assert [record in text for text in written(examples=True)] == [True, False]


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_a_trained_folder_names_its_backbone_and_holds_images_only_on_request(cli):
    torch.manual_seed(0)
    weights = timm.create_model("test_resnet", num_classes=0).state_dict()
    save_file({name: tensor.numpy() for name, tensor in weights.items()}, "weights.safetensors")
    rng = np.random.default_rng(0)
    c, y = rng.integers(2, size=(2, 400))
    files = [f"secret-{row}.png" for row in range(400)]
    for file, red, blue in zip(files, y, c, strict=True):
        pixels = rng.integers(100, size=(16, 16, 3)) + 150 * np.array([red, 0, blue])
        Image.fromarray(pixels.astype(np.uint8)).save(file)
    patients = [f"secret patient {row // 2}" for row in range(400)]
    pd.DataFrame({"file": files, "c": c, "y": y, "patient": patients}).to_csv("rows.csv")
    command = ["train", "rows.csv", *ROLES[:2], "--image=file", "--group=patient", "--model=cem"]
    command += ["--backbone=test_resnet", "--weights=weights.safetensors", "--image-size=32"]
    command += ["--setting=epochs=10", "--no-by-concept", "--out=run", "--overwrite"]

    assert cli(*command)[0] == 0
    metrics = json.loads(Path("run/metrics.json").read_text())
    settings = metrics["settings"]
    assert (settings["backbone"], settings["image_size"]) == ("test_resnet", 32)
    assert metrics["audit"]["found"] and not settings["fine_tuned"]
    saved = b"".join(contents("run").values())
    assert b"secret" not in saved and b"image/jpeg" not in saved

    assert cli(*command, "--examples")[0] == 0
    assert "image/jpeg" in Path("run/audit.html").read_text("utf-8")
