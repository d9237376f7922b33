"""Tables, images, checkpoints and studies, as people really save them."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from devicebench.cli import main
from devicebench.config.load import load_settings
from devicebench.errors import UserError
from support import learnable, tiny, write_folders

SIDES = ["train"] * 12 + ["test"] * 6


def labelled(folder, classes, splits=SIDES):
    (folder / "images").mkdir()
    for number, image in enumerate(learnable(len(splits))[0]):
        Image.fromarray(image).save(folder / "images" / f"{number}.png")
    rows = [[f"{number}.png", classes[number % 3], split] for number, split in enumerate(splits)]
    return pd.DataFrame(rows, columns=["file", "label", "split"])


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (["Bär", "Käfer", "Möwe"], {"encoding": "cp1252", "sep": ";"}),
        (["кошка", "лиса", "собака"], {"encoding": "cp1251"}),
        (["café", "crème", "猫"], {"encoding": "utf-16", "sep": "\t"}),
        (["NA", "None", "null"], {"encoding": "utf-8-sig", "lineterminator": "\r"}),
    ],
)
def test_a_text_table(prepared, tmp_path, classes, options):
    labelled(tmp_path, classes).to_csv(tmp_path / "labels.csv", index=False, **options)
    info = prepared(tmp_path).info
    assert (info.classes, info.train_count, info.test_count) == (classes, 12, 6)


def test_a_table_from_chinese_excel(prepared, tmp_path):
    table = labelled(tmp_path, "猫鹿牛", ["训练"] * 9 + ["测试"] * 9)
    table.to_csv(tmp_path / "labels.csv", index=False, encoding="gbk")
    info = prepared(tmp_path).info
    assert (set(info.classes), info.train_count, info.test_count) == (set("猫鹿牛"), 9, 9)


def test_a_guessed_encoding_is_named_and_can_be_set(prepared, tmp_path):
    labelled(tmp_path, "貓狗鳥").to_csv(tmp_path / "labels.csv", index=False, encoding="big5")
    assert "set the dataset's encoding" in prepared(tmp_path).info.warnings[0]
    info = prepared(tmp_path, encoding="Big5").info
    assert set(info.classes) == set("貓狗鳥") and not info.warnings


def test_a_workbook_with_a_cover_sheet_and_numbers(prepared, tmp_path):
    table = labelled(tmp_path, [1, 2, 10])
    table["file"] = range(len(table))
    with pd.ExcelWriter(tmp_path / "labels.xlsx") as book:
        pd.DataFrame([["About this data"]]).to_excel(book, sheet_name="Cover", index=False, header=False)
        table.to_excel(book, sheet_name="Labels", index=False, startrow=2)
    data = prepared(tmp_path)
    assert data.info.classes == ["1", "2", "10"] and sorted(data.test.labels) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("heading", ["split", "data_split", "group"])
def test_unknown_values_in_a_split_column_are_named(prepared, tmp_path, heading):
    table = labelled(tmp_path, "abc", [*SIDES, "tst", "exclude"]).rename(columns={"split": heading})
    table.to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(UserError, match=r"'tst' \(line 20\), 'exclude' \(line 21\)"):
        prepared(tmp_path)


def test_a_column_of_flags_gives_the_split_and_one_of_other_words_can_be_ignored(prepared, tmp_path):
    table = labelled(tmp_path, "abc", [False] * 9 + [True] * 9)
    table.rename(columns={"split": "is_valid"}).to_csv(tmp_path / "labels.csv", index=False)
    assert prepared(tmp_path).info.test_count == 9
    table.to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(UserError, match="split_column: ignore"):
        prepared(tmp_path)
    assert prepared(tmp_path, split_column="ignore").info.test_count == 3


@pytest.mark.parametrize(("low", "high"), [(0, 4095), (29000, 31000), (0, 65535)])
def test_deep_images_share_one_scale_that_fills_8_bits(prepared, tmp_path, low, high):
    ramp = np.linspace(0, 1, 1024).reshape(32, 32)
    for split, name, top in [("train", "a", 1), ("train", "b", 0.2), ("test", "a", 0.6), ("test", "b", 0.4)]:
        (tmp_path / split / name).mkdir(parents=True)
        Image.fromarray(np.rint(low + top * ramp * (high - low)).astype("u2")).save(tmp_path / split / name / "0.png")
    data = prepared(tmp_path)
    assert len(np.unique(data.train.images)) == 256
    assert [image.max() for image in [*data.train.images, *data.test.images]] == [255, 51, 153, 102]


@pytest.mark.parametrize("form", ["folders", "npz"])
def test_our_own_split_keeps_identical_images_on_one_side(prepared, tmp_path, form):
    images, labels = (np.concatenate([each] * 3) for each in learnable(30))
    source = tmp_path / "data.npz" if form == "npz" else tmp_path
    if form == "npz":
        np.savez(source, images=images, labels=labels)
    for number, (image, label) in enumerate(zip(images, labels, strict=True) if form == "folders" else []):
        (tmp_path / "abc"[label]).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / "abc"[label] / f"{number}.png")
    data = prepared(source)
    train, test = ({image.tobytes() for image in split.images} for split in (data.train, data.test))
    assert test and not train & test and data.info.train_count + data.info.test_count == 90


def test_a_checkpoint_with_its_classes_in_another_order_scores_as_it_should(project):
    write_folders(project.folder / "pets", 30)
    source = (
        "from torch import nn\ndef Net():\n    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), "
        "nn.Linear(3, 3))"
    )
    (project.folder / "net.py").write_text(source)
    weights = {"2.weight": 10 * torch.eye(3)[[2, 0, 1]], "2.bias": torch.zeros(3)}
    experiment = tiny(model="net.py:Net", dataset="pets", weights="saved.pth", epochs=0)
    project.write(experiment, datasets={"pets": "pets"}, modes="baseline")
    torch.save({"state_dict": weights, "classes": ["owl", "cat", "dog"]}, "saved.pth")
    project.run()
    assert project.table().test_accuracy[0] == 1
    torch.save({"state_dict": weights, "classes": ["owl", "cat", "fox"]}, "saved.pth")
    with pytest.raises(UserError, match="not the same classes"):
        project.run()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_study_file_in_any_encoding_reaches_snakemake_as_utf8(project, monkeypatch, encoding):
    text = "# Étude des modèles\r\ncurrency: €\r\nexperiments: [{model: lenet5, dataset: sample}]\r\n"
    (project.folder / "study.yaml").write_bytes(text.encode(encoding))
    assert load_settings([project.folder / "study.yaml"]).currency == "€"
    commands = []

    def execute(command):
        commands.append(command)
        raise SystemExit

    monkeypatch.setattr("devicebench.cli.run_snakemake", execute)
    with pytest.raises(SystemExit):
        main(["run", "--configfile", "study.yaml"])
    assert "currency: €" in (project.folder / commands[0][-1]).read_text(encoding="utf-8")
