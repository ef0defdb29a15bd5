"""Running the Python and the commands of a page of the manual."""

import re
import shlex

import numpy as np
import pandas as pd
import timm
import torch
import typer.main
from layouts import write_nih
from safetensors.torch import save_file

from cbmlib.cli import app
from cbmlib.models import RECIPES


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("cbmlib ")]


def run_python(page):
    """In the current folder. Any model that the page adds is removed again."""
    code, shipped = "\n".join(blocks(page, "python")), set(RECIPES)
    assert "assert" in code
    try:
        exec(code, {"__name__": "__main__"})
    finally:
        for name in set(RECIPES) - shipped:
            del RECIPES[name]


def run_commands(page, cli, folder):
    """`reproduce` is only parsed, training is brief, and images get weights with no download."""
    write_users_files(folder)
    image_models = []
    for words in commands(page):
        if words[0] == "reproduce":
            typer.main.get_command(app).commands["reproduce"].make_context("reproduce", words[1:])
            continue
        if words[0] in ("train", "compare"):
            words += ["--setting", "epochs=2"]
        if "--image" in words:
            torch.manual_seed(0)
            save_file(timm.create_model("resnet18", num_classes=0).state_dict(), "w.safetensors")
            words += ["--weights", "w.safetensors", "--image-size", "32"]
            image_models.append(words[words.index("--out") + 1])
        if words[0] == "predict" and words[1] in image_models:
            words += ["--weights", "w.safetensors"]
        assert cli(*words)[0] == 0, words


def write_users_files(folder):
    """What the examples name."""
    rng = np.random.default_rng(0)
    ripe, bruised, red = rng.integers(2, size=(3, 150))
    colour = np.array(["green", "red"])[red]
    rows = pd.DataFrame({"ripe": ripe, "bruised": bruised, "colour": colour})
    for name, truth in (("ripe", ripe), ("bruised", bruised), ("red", red)):
        for prefix in ("sensor", "p", "side", "z"):
            rows[f"{prefix}_{name}"] = truth + rng.normal(0, 0.2, 150)
    rows = rows.drop(columns="p_red").assign(true_ripe=ripe, patient=np.arange(150) // 2)
    rows["use"] = rows["diagnosis"] = np.where(ripe & red, "eat", "wait")
    for name in ("fruit", "new", "rows"):
        rows.to_csv(folder / f"{name}.csv", index=False)
    rows.to_excel(folder / "rows.xlsx", index=False)
    arrays = {"concepts": ripe[:, None], "labels": red, "representation": rows[["z_red"]]}
    np.savez(folder / "arrays.npz", **arrays)
    np.savez(folder / "scores.npz", scores=rows[["p_ripe"]], labels=red, features=rows[["z_red"]])
    write_nih(folder).parent.rename(folder / "scans")
